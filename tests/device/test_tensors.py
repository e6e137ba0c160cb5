"""Tensors of every type reach the disk and other ranks whole, and a device tells them apart by a single bit."""

from functools import partial

import numpy as np
import paddle
import paddle.distributed as dist
import pytest

from paddle_resume import ShardingIO
from paddle_resume.distributed.fleet import ranks
from paddle_resume.state.checksums import checksums
from tests.device.kit import emulated, need
from tests.kit import runs
from tests.kit.forks import on_ranks

# By Paddle's name, the numpy type that carries the bits.
TYPES = {name: name for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")}
TYPES |= {"bfloat16": "uint16", "complex64": "complex64", "float8_e4m3fn": "int8"}


def random_bits(dtype, shape, seed):
    values = np.random.default_rng(seed).integers(0, 2 if dtype == "bool" else 100, shape)
    return np.asarray(values).astype(TYPES[dtype])


def _holder(seed):
    model = paddle.nn.Linear(2, 2)
    for dtype in TYPES:
        for name, shape in {"scalar": (), "empty": (0, 3), "small": (3, 5), "large": (300, 301)}.items():
            tensor = paddle.to_tensor(random_bits(dtype, shape, seed))
            if not dtype.startswith("float8"):
                model.register_buffer(f"{dtype}_{name}", tensor)
            elif name in ("small", "large"):
                model.register_buffer(f"{dtype}_{name}", tensor.view(dtype))
    model.register_buffer("transposed", paddle.to_tensor(random_bits("float32", (300, 301), seed)).t())
    return model


def _saved_and_loaded(out, background):
    dist.init_parallel_env()
    saved, loaded, warnings = _holder(dist.get_rank()), _holder(9), []
    with runs.warnings_into(warnings):
        io = ShardingIO(saved)
        io.save(out, 1, background=background)
        io.wait()
        io.close()
        ShardingIO(loaded).load(out)
    assert not any(model.transposed.is_contiguous() for model in (saved, loaded)), "a view stays a view"
    on_device = {name for name, tensor in loaded.state_dict().items() if not tensor.place.is_cpu_place()}
    return runs.weights_of(saved), runs.weights_of(loaded), on_device, [w for w in warnings if "not work here" in w]


@pytest.mark.parametrize("background", [False, True])
def test_each_rank_gets_back_its_own_tensors_of_every_type(tmp_path, background):
    need(2)
    for saved, loaded, on_device, failed_trials in on_ranks(2, _saved_and_loaded, tmp_path, background):
        runs.assert_same_tensors(loaded, saved)
        assert on_device == saved.keys()
        assert not failed_trials


def _checksums_of_variants(dtype):
    """Return the checksums of a tensor, of its copy in a larger buffer, and of tensors that differ from it slightly."""
    array, generator = random_bits(dtype, 100_003, 0), np.random.default_rng(1)
    variants = [array[::-1].copy(), np.roll(array, 4096)]
    last = array.nbytes * 8 - 1
    width = array.itemsize * 8
    for bits in [[0], [last], [width - 1, 2 * width - 1], *generator.integers(0, last, (30, 1))]:
        variants.append(array.copy())
        for bit in bits:
            variants[-1].view(np.uint8)[bit // 8] ^= 1 << bit % 8
    at_offset = paddle.to_tensor(np.concatenate([array[:3], array]))[3:]
    return checksums([paddle.to_tensor(array), at_offset, *map(paddle.to_tensor, variants)])


def _checksums_by_type():
    return [_checksums_of_variants(dtype) for dtype in ("uint8", "bfloat16", "float32", "float64")]


def _without_warning(flags):
    paddle.set_flags(flags)
    warnings = []
    with runs.warnings_into(warnings):
        found = _checksums_by_type()
    assert not warnings
    return found


def _rounding(work):
    multiply = paddle.Tensor.__mul__
    paddle.Tensor.__mul__ = lambda x, y: multiply(x.astype("float64"), y.astype("float64")).astype(x.dtype)
    warnings = []
    with runs.warnings_into(warnings):
        found = work()
    assert sum("Comparing tensors on the device does not work" in warning for warning in warnings) == 1
    return found


@pytest.mark.parametrize(
    "work",
    [
        partial(_without_warning, {}),
        partial(_without_warning, {"FLAGS_use_stride_kernel": False}),
        pytest.param(partial(_rounding, _checksums_by_type), marks=emulated),
    ],
    ids=["on the device", "as NPU scripts set it up", "on a device that rounds integers"],
)
def test_a_checksum_changes_with_any_bit_and_not_with_the_offset(work):
    for first, copy, *others in on_ranks(1, work)[0]:
        assert first == copy
        assert len({first, *others}) == 1 + len(others)


SIZES = {(0, 1): 5, (0, 2): 4096, (2, 0): 1, (2, 1): 70_002}


def message(sender, to):
    return np.random.default_rng([sender, to]).integers(0, 256, SIZES[sender, to], np.uint8)


def _exchange():
    dist.init_parallel_env()
    outgoing = {to: message(sender, to) for sender, to in SIZES if sender == dist.get_rank()}
    return {sender: data.tobytes() for sender, data in ranks.exchange(outgoing, SIZES).items()}


@pytest.mark.each_host
def test_ranks_exchange_bytes_although_some_have_none_to_send():
    need(3)
    for rank, arrived in enumerate(on_ranks(3, _exchange)):
        assert arrived == {sender: message(sender, to).tobytes() for sender, to in SIZES if to == rank}
