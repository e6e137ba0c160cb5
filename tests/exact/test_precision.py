"""Master weights, the loss scaler and offloaded state resume exactly, and move across layouts."""

from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_resume import ShardingIO, Trainer, UnsupportedError
from tests.kit import data, runs
from tests.kit.layouts import LAYOUTS, Layout, assert_travels, last_checkpoint_as_source, sharded, trained, whole
from tests.kit.parallel_models import Gated

ONE = LAYOUTS["one process"]
GATED = {"model": Gated, "data": partial(data.Points, 60)}
BF16 = GATED | {"model": partial(Gated, dtype="bfloat16"), "bf16": True, "fp16_opt_level": "O2"}
FP16 = GATED | {"model": partial(Gated, dtype="float16"), "fp16": True, "fp16_opt_level": "O2"}
SPLIT = Layout(3, {"sharding": "stage1", "sharding_parallel_config": "split_param", "amp_master_grad": True})


def masters(tensors):
    return {name.removesuffix("/master"): tensor for name, tensor in tensors.items() if name.endswith("/master")}


def assert_moved_in_half(resumed, unbroken):
    """A gradient has 8 bits, and two steps move a weight by up to 2e-3. Rounding a master would move it by 1e-3."""
    runs.assert_same_tensors(whole(resumed, "start"), whole(unbroken, 2))
    ours, theirs = (masters(whole(run, 4)) for run in (resumed, unbroken))
    assert len(ours) == len(theirs) == 4
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=2e-5, err_msg=name)


@pytest.mark.parametrize(
    ("options", "layouts"),
    [
        (BF16, (SPLIT, LAYOUTS["stage 2"], LAYOUTS["tensor"])),
        (BF16, (LAYOUTS["stage 3"], ONE)),
        (BF16, (LAYOUTS["tensor"], LAYOUTS["stage 3"], SPLIT)),
        (BF16, (LAYOUTS["stage 2"], LAYOUTS["stage 1"])),
        (BF16 | {"offload_optim": True, "use_async_save": True}, (LAYOUTS["stage 1"], SPLIT, ONE)),
    ],
    ids=["bf16 split_param", "bf16 stage 3", "bf16 tensor", "bf16 stage 2", "offloaded"],
)
def test_master_weights_move(tmp_path, options, layouts):
    assert_travels(tmp_path, *layouts, check=assert_moved_in_half, **options)


class Overflowing(Trainer):
    """One rank overflows in the step before the save."""

    def _wrap_amp_model(self, args, model):
        create = paddle.amp.GradScaler

        def enabled(**options):
            # The scaler turns itself off unless it sees an accelerator, though the CPU has its kernels.
            with mock.patch.object(paddle.base.libpaddle.Place, "is_gpu_place", return_value=True):
                return create(**options)

        with mock.patch.object(paddle.amp, "GradScaler", enabled):
            super()._wrap_amp_model(args, model)

    def compute_loss(self, model, inputs, return_outputs=False):
        loss = super().compute_loss(model, inputs)
        if self.state.global_step == 1 and self.args.process_index == 0:
            loss.register_hook(lambda gradient: gradient * float("inf"))
        return loss

    def log(self, logs, **kwargs):
        super().log(logs | {"eval_loss": float(self.scaler._scale)}, **kwargs)


def test_the_scaler_just_after_an_overflow(tmp_path):
    options = FP16 | {"trainer": Overflowing, "scale_loss": 64, "amp_master_grad": True, "warmup_steps": 0}

    def check(resumed, unbroken):
        assert_moved_in_half(resumed, unbroken)
        assert {rank.logs[-1][1]["eval_loss"] for rank in (*resumed, *unbroken)} == {32}

    assert_travels(tmp_path, LAYOUTS["stage 1"], SPLIT, check=check, **options)


@pytest.mark.parametrize("layout", [ONE, Layout(2, sharded(2)), LAYOUTS["stage 3"]], ids=["one", "stage 2", "stage 3"])
def test_between_float32_and_bf16_no_precision_is_lost(tmp_path, layout):
    full = whole(trained(ONE, tmp_path / "full", **GATED), 2)
    moments = {name: tensor for name, tensor in full.items() if "/" in name}
    weights = {name: tensor for name, tensor in full.items() if "/" not in name}

    half = trained(layout, tmp_path / "half", tmp_path / "full", **BF16)
    rounded = {name: tensor.astype(ml_dtypes.bfloat16).view("uint16") for name, tensor in weights.items()}
    precise = {f"{name}/master": tensor for name, tensor in weights.items()}
    runs.assert_same_tensors(whole(half, "start"), rounded | precise | moments)

    source = last_checkpoint_as_source(tmp_path / "half", tmp_path)
    back, saved = whole(trained(ONE, tmp_path / "back", source, **GATED), "start"), whole(half, 4)
    runs.assert_same_tensors(back, {name: saved[name] for name in moments} | masters(saved))


def test_an_xpus_scaled_moments_are_refused_by_name(tmp_path, monkeypatch):
    monkeypatch.setenv("xpu_adamw_moment_dtype", "fp16")
    trainer = runs.run(tmp_path / "on the CPU", max_steps=1).trainer
    io = ShardingIO(trainer.model, trainer.optimizer)
    monkeypatch.setattr(paddle, "is_compiled_with_xpu", lambda: True)
    for action in (trainer.train, partial(io.save, tmp_path, 1), partial(io.load, tmp_path / "on the CPU")):
        with pytest.raises(UnsupportedError, match="xpu_adamw_moment_dtype=fp16"):
            action()
    assert io.save(tmp_path, 2, weights_only=True).is_dir()
