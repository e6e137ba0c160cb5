"""What an adapter says about its host. The defaults are what all hosts have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar


class Adapter:
    name: ClassVar[str]  # also that of the host's logger
    package: ClassVar[str]
    since: ClassVar[int] = 0  # the first major version that this adapter is for
    tested: ClassVar[str]
    tested_paddle: ClassVar[str]
    extra: ClassVar[str]  # ours, which installs the tested version

    # The code knows each flag by its name in PaddleNLP 3.0.
    renamed: ClassVar[Mapping[str, str]] = {}
    # Save and load methods that the stock checkpoint code goes through, and ours does not.
    bypassed: ClassVar[tuple[str, ...]] = (
        "save_model",
        "_save",
        "_rotate_checkpoints",
        "_sorted_checkpoints",
        "_load_from_checkpoint",
        "_load_from_peft_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_load_best_model_from_peft_checkpoint",
        "_set_state_dict_in_model",
    )

    def inert(self, args: Any) -> dict[str, str]:
        """The checkpoint flags of this host alone that are set and have no effect, each with the reason."""
        return {}

    def refused(self, trainer: Any) -> dict[str, object]:
        """What cannot be checkpointed on this host alone, each with whether the run uses it."""
        return {}

    def save_preprocessors(self, trainer: Any, folder: Path) -> None:
        if trainer.tokenizer is not None:
            trainer.tokenizer.save_pretrained(str(folder))
