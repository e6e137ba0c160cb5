"""ShardingIO as the Trainer needs it."""

from paddle_resume.sharding_io import ShardingIO
from paddle_resume.state import tensors
from paddle_resume.state.rates import Rates


class TrainerIO(ShardingIO):
    """Its loads leave the learning rate to be settled later, since a scheduler may read a callback's state."""

    _load_settles_rates = False

    @property
    def rates(self) -> Rates:
        return self._state.rates

    def digest(self) -> int:
        """Return a hash of all tensors that this rank would save."""
        lives = self._state.tensors(self._state.optimizer_state(), weights_only=False)
        return tensors.digest(live.tensor for live in lives)

    def sample_weights(self) -> int:
        """Return a hash of a sample of this rank's weights, which is quick enough to decide on a warning."""
        return tensors.digest((live.tensor for live in self._state.weights()), sampled=True)
