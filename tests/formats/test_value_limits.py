"""An array that is too large for an encoded value is refused before it is copied."""

import numpy as np
import paddle
import pytest

from paddle_resume import SaveError, ShardingIO
from paddle_resume.core import values
from paddle_resume.state import tensors


class Uncopied(np.ndarray):
    def tobytes(self):
        pytest.fail("the array was copied")


def test_an_array_past_the_limit_gets_an_error_that_states_it(tmp_path):
    huge = np.broadcast_to(np.float32(0), 1 << 30).view(Uncopied)
    with pytest.raises(SaveError, match=r"Cannot save seen: .* 4,294,967,296 bytes.* 4 GiB"):
        ShardingIO(paddle.nn.Linear(2, 2)).save(tmp_path, 1, extra={"seen": [huge]})


def test_so_does_a_tensor(monkeypatch):
    monkeypatch.setattr(values, "MAX_BYTES", 399)
    monkeypatch.setattr(tensors, "cpu_bytes", lambda tensor: pytest.fail("the tensor was copied"))
    with pytest.raises(SaveError, match=r"Cannot save seen: .* 400 bytes.* 4 GiB"):
        values.encode(paddle.zeros([10, 10]), "seen", tensors.as_raw)
