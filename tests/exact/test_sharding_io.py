"""ShardingIO in a loop of one's own, with no Trainer."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors import safe_open

from paddle_resume import (
    CheckpointNotFoundError,
    IncompatibleCheckpointError,
    SaveError,
    ShardingIO,
    UnsupportedError,
)
from paddle_resume.engine import planner
from paddle_resume.state.tensors import cpu_bytes
from tests.kit import data, models
from tests.kit.forks import on_ranks
from tests.kit.runs import assert_same_tensors, names_in, run, weights_of


def loop(folder, seed, steps, optimizer_of, **saving):
    paddle.seed(seed)
    model = models.Smooth()
    optimizer = optimizer_of(model)
    io = ShardingIO(model, optimizer)
    restored = io.load(folder, missing_ok=True)
    losses = restored.extra["losses"] if restored else []

    def closure():
        optimizer.clear_grad()
        loss = model(x, x[:, :1] ** 2)[0]
        loss.backward()
        return loss

    for step in range(restored.step if restored else 0, steps):
        x = paddle.randn([8, 4])
        losses.append(float(closure()))
        io.wait_for_copy()
        optimizer.step(closure) if isinstance(optimizer, paddle.optimizer.LBFGS) else optimizer.step()
        if not isinstance(optimizer._learning_rate, float):
            optimizer._learning_rate.step()
        io.save(folder, step + 1, extra={"losses": losses}, total_limit=2, **saving)
    io.wait()
    io.close()
    return losses, weights_of(model)


def adam(model):
    return paddle.optimizer.Adam(paddle.optimizer.lr.StepDecay(0.1, 2), parameters=model.parameters())


@pytest.mark.parametrize(
    ("optimizer_of", "saving"),
    [
        (adam, {}),
        (adam, {"background": True}),
        (adam, {"background": True, "defer_optimizer_copy": True}),
        (lambda model: paddle.optimizer.LBFGS(0.1, max_iter=2, parameters=model.parameters()), {}),
    ],
)
def test_a_loop_resumes_exactly(tmp_path, optimizer_of, saving):
    losses, weights = loop(tmp_path / "unbroken", 0, 6, optimizer_of, **saving)
    loop(tmp_path / "out", 0, 3, optimizer_of, **saving)
    resumed_losses, resumed_weights = loop(tmp_path / "out", 1, 6, optimizer_of, **saving)
    assert resumed_losses == losses
    assert_same_tensors(resumed_weights, weights)
    assert names_in(tmp_path / "out") == ["checkpoint-5", "checkpoint-6"]


TYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e4m3fn float8_e5m2"


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("dtype", TYPES.split())
def test_tensors_of_every_type_and_shape(tmp_path, dtype, background):
    def layer(scale):
        paddle.seed(0)
        result = paddle.nn.Layer()
        shapes = {"scalar": [], "empty": [0, 3], "small": [3, 2], "large": [300, 301]}
        for name, shape in shapes.items():
            result.register_buffer(name, (paddle.rand(shape) * scale).astype(dtype))
        result.register_buffer("transposed", (paddle.rand([300, 301]) * scale).astype(dtype).t())
        return result

    saved, target = layer(9), layer(0)
    io = ShardingIO(saved)
    io.save(tmp_path, 0, extra={"tensor": saved.small}, background=background)
    io.wait()
    restored = ShardingIO(target).load(tmp_path)
    assert_same_tensors(weights_of(target), weights_of(saved))
    assert restored.extra["tensor"].dtype == saved.small.dtype == target.large.dtype
    assert restored.extra["tensor"].numpy().tobytes() == saved.small.numpy().tobytes()
    with safe_open(next(tmp_path.glob("*/model-*")), "np") as file:
        assert file.get_slice("large").get_shape() == [300, 301]


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_that_lie_inside_a_shared_buffer(tmp_path, dtype, background):
    def layer():
        result, flat = paddle.nn.Layer(), paddle.rand([300_000]).astype(dtype)
        for name, part in {"small": slice(100, 200), "large": slice(100_000, 200_000)}.items():
            result.register_buffer(name, flat[part])
        return result, flat

    (saved, _), (target, flat) = layer(), layer()
    expected = flat.numpy()
    expected[100:200], expected[100_000:200_000] = saved.small.numpy(), saved.large.numpy()
    io = ShardingIO(saved)
    io.save(tmp_path, 0, background=background)
    io.wait()
    ShardingIO(target).load(tmp_path)
    assert_same_tensors(weights_of(target), weights_of(saved))
    assert flat.numpy().tobytes() == expected.tobytes()


def test_the_bytes_of_a_small_tensor_do_not_drag_its_buffer_along():
    flat = paddle.arange(1_000_000, dtype="float32")
    with mock.patch.object(paddle.Tensor, "numpy", side_effect=AssertionError("it copies the whole buffer")):
        data = cpu_bytes(flat[1000:1010])
    flat.zero_()  # a view, which would keep the buffer alive, would change with it
    assert data.view("float32").tolist() == list(range(1000, 1010))


def test_a_bfloat16_model_opens_with_from_pretrained(tmp_path):
    model = models.llama()
    model.to(dtype="bfloat16")
    path = ShardingIO(model).save(tmp_path, 1)
    assert_same_tensors(weights_of(type(model).from_pretrained(str(path))), weights_of(model))


def test_the_plan_and_the_buffers_are_reused(tmp_path, monkeypatch):
    plans, plan_writes = [], planner.plan_writes
    monkeypatch.setattr(planner, "plan_writes", lambda *args: plans.append(1) or plan_writes(*args))
    model = models.Smooth()
    io = ShardingIO(model)
    addresses = []
    for step in range(3):
        io.save(tmp_path, step, background=True)
        addresses.append([buffer.ctypes.data for buffer in io._saver._buffers._plain.values()])
    assert (len(plans), addresses[1:]) == (1, addresses[:2])
    model.register_buffer("new", paddle.ones([1]))
    io.save(tmp_path, 3)
    assert len(plans) == 2


def test_loading_weights_alone_refreshes_master_weights(tmp_path):
    source, model = models.Half(), models.Half()
    ShardingIO(source).save(tmp_path, 1)
    optimizer = paddle.optimizer.AdamW(0.0, parameters=model.parameters(), multi_precision=True)

    def step():
        model(paddle.ones([1, 4]), paddle.ones([1, 1]))[0].backward()
        optimizer.step()

    step()
    ShardingIO(model, optimizer).load(tmp_path, weights_only=True)
    step()
    assert_same_tensors(weights_of(model), weights_of(source))


def test_wrong_use_is_named(tmp_path):
    model = models.Smooth()
    io = ShardingIO(model, adam(model))
    with pytest.raises(CheckpointNotFoundError):
        io.load(tmp_path)
    for step in (-1, 1.5, "../x"):
        with pytest.raises(SaveError, match="whole number"):
            io.save(tmp_path, step)
    with pytest.raises(SaveError, match="must be JSON"):
        io.save(tmp_path, 1, metadata={"array": np.zeros(2)})
    (tmp_path / "checkpoint-1").touch()
    with pytest.raises(SaveError, match="is not a folder"):
        io.save(tmp_path, 1)
    with pytest.raises(SaveError, match="Cannot write to"):
        io.save(tmp_path / "checkpoint-1/run", 1)
    assert names_in(tmp_path) == ["checkpoint-1"]

    io.save(tmp_path, np.int64(2))
    with pytest.raises(IncompatibleCheckpointError, match="ShardingIO alone"):
        run(tmp_path, "auto", model=models.Smooth, data=data.Points)
    model.register_buffer("wide", paddle.ones([1]).astype("complex128"))
    with pytest.raises(UnsupportedError, match="wide has the type complex128"):
        io.save(tmp_path, 3)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(False, False), (False, True), (True, False), (True, True)])
def test_a_loss_scaler_may_be_disabled_on_either_side(tmp_path, monkeypatch, saved_on, loaded_on):
    with monkeypatch.context() as patch:
        patch.setattr(paddle.base.libpaddle.Place, "is_gpu_place", lambda place: True)
        first, second = paddle.amp.GradScaler(saved_on, 8.0), paddle.amp.GradScaler(loaded_on, 64.0)
    model = paddle.nn.Linear(2, 2)
    ShardingIO(model, scaler=first).save(tmp_path, 1)
    ShardingIO(model, scaler=second).load(tmp_path)
    assert second.is_enable() == loaded_on
    assert not loaded_on or float(second.state_dict()["scale"]) == (8 if saved_on else 64)


def load_from_different_paths(folder):
    dist.init_parallel_env()
    io = ShardingIO(model := models.Wide())
    for value, name in enumerate("ab"):
        for parameter in model.parameters():
            parameter.set_value(paddle.full_like(parameter, value))
        io.save(folder / name, 1, extra={"name": name})
    extra = io.load(folder / "ab"[dist.get_rank()]).extra
    return extra["name"], {float(parameter.max()) for parameter in model.parameters()}


def test_on_a_shared_disk_the_first_ranks_path_decides(tmp_path):
    assert on_ranks(2, load_from_different_paths, tmp_path) == [("a", {0.0})] * 2
