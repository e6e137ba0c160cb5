"""This module lists the layouts under test, and trains on them in runs that can be compared with each other."""

import functools
import re
from typing import NamedTuple

import numpy as np
import paddle.distributed as dist
import pytest
from paddle.distributed.sharding import group_sharded_parallel

from tests.kit import data, runs, wholes
from tests.kit.forks import attempt, on_ranks
from tests.kit.hosted import stock

GLOBAL_BATCH = 12
# Stage 3 would slice no weight of a tiny model.
dist.sharding.group_sharded_parallel = functools.partial(group_sharded_parallel, segment_size=100)


class Layout(NamedTuple):
    ranks: int
    flags: dict

    def options(self):
        """Return the layout's flags, with a global batch that is the same on all layouts."""
        sharing = [value for name, value in self.flags.items() if name in _SHARE_SAMPLES]
        data_ranks = self.ranks // int(np.prod(sharing))
        accumulation = self.flags.get("pipeline_parallel_degree", 2 if data_ranks == 2 else 1)
        accumulation = self.flags.get("gradient_accumulation_steps", accumulation)
        size = GLOBAL_BATCH // data_ranks // accumulation
        return {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation} | self.flags


_SHARE_SAMPLES = (
    "tensor_parallel_degree",
    "pipeline_parallel_degree",
    "sep_parallel_degree",
    "context_parallel_degree",
)
# split_param asks for main gradients, and those for mixed precision, which at O1 leaves the CPU in float32.
MAIN_GRAD = {"bf16": True, "fp16_opt_level": "O1", "amp_master_grad": True}
TENSOR = {"tensor_parallel_degree": 2}
PIPELINE = {
    "pipeline_parallel_degree": 2,
    "pipeline_parallel_config": "disable_batch_p2p_comm disable_partial_send_recv",
}


def pipelined(option):
    return PIPELINE | {"pipeline_parallel_config": f"{PIPELINE['pipeline_parallel_config']} {option}"}


def sharded(stage, config="", **more):
    main_grad = MAIN_GRAD if "split_param" in config else {}
    return {"sharding": f"stage{stage}", "sharding_parallel_config": config} | main_grad | more


LAYOUTS = {
    "one process": Layout(1, {}),
    "data": Layout(2, {}),
    "stage 1": Layout(2, sharded(1)),
    "tensor": Layout(2, TENSOR),
    "split_param": Layout(3, sharded(1, "split_param")),
    "pipeline": Layout(2, PIPELINE),
    "stage 3": Layout(3, sharded(3)),
    "stage 1, fusion and overlap": Layout(2, sharded(1, "enable_stage1_tensor_fusion enable_stage1_overlap")),
    "tensor x split_param": Layout(4, TENSOR | sharded(1, "split_param")),
    "stage 2": Layout(2, sharded(2)),
    "tensor x pipeline": Layout(4, TENSOR | PIPELINE),
    "split_param, overlap": Layout(2, sharded(1, "split_param enable_stage1_overlap enable_stage1_allgather_overlap")),
    "data x stage 1": Layout(4, sharded(1, sharding_parallel_degree=2)),
    "stage 2, overlap": Layout(2, sharded(2, "enable_stage2_overlap")),
    "pipeline x split_param, overlap": Layout(4, sharded(1, "split_param") | pipelined("enable_sharding_comm_overlap")),
    "data x pipeline": Layout(4, PIPELINE),
    "stage 1, broadcast overlap": Layout(2, sharded(1, "enable_stage1_broadcast_overlap")),
    "tensor x stage 1": Layout(4, TENSOR | sharded(1)),
    "data x stage 3": Layout(4, sharded(3, sharding_parallel_degree=2)),
    "tensor x stage 2": Layout(4, TENSOR | sharded(2)),
    "data x split_param": Layout(4, sharded(1, "split_param enable_release_grads", sharding_parallel_degree=2)),
}


def on_layout(layout, work):
    """Run `work(layout)`, which returns a dict, on each rank. Return the list of the ranks' values for each key."""
    results = on_ranks(layout.ranks, work, layout)
    return {key: [result[key] for result in results] for key in results[0]}


# Decay and clipping are off: stage 3 decays no sliced weight, and a pipeline's norm counts a tied weight twice.
# The large epsilon keeps Adam from amplifying rounding.
SMOOTH = {"weight_decay": 0.0, "max_grad_norm": 0.0, "adam_epsilon": 1e-3, "learning_rate": 1e-3, "warmup_steps": 1}
SAVED_AT = 2


def train(out, layout, source=None, **options):
    """Train four steps, or the last two from `source`. The result has this rank's state at the start and each save."""

    class Keep(stock.TrainerCallback):
        def on_train_begin(self, args, state, control, **kwargs):
            result.states = {"start": wholes.local_state(result.trainer)}

        def on_train_end(self, args, state, control, **kwargs):
            if args.load_best_model_at_end:
                result.states["end"] = wholes.local_state(result.trainer)

        def on_save(self, args, state, control, **kwargs):
            result.states[state.global_step] = wholes.local_state(result.trainer)

    defaults = SMOOTH | {
        "data": functools.partial(data.Tokens, 60),
        "max_steps": 4,
        "save_steps": 2,
        "logging_steps": 3,
    }
    options = defaults | layout.options() | options
    result = runs.build(out, callbacks=[Keep, *options.pop("callbacks", ())], init_seed=5 if source else 0, **options)
    with runs.warnings_into(result.warnings):
        result.train_loss = result.trainer.train(source and source / f"checkpoint-{SAVED_AT}").training_loss
    return result


def whole(results, stage):
    """Return the whole tensors that the ranks had at a stage: "start", "end" or the step of a save."""
    return wholes.put_together([result.states[stage] for result in results])


def assert_exact(resumed, unbroken):
    """Assert that each rank resumed exactly. Both arguments are lists with the result of every rank."""
    for ours, theirs in zip(resumed, unbroken, strict=True):
        runs.assert_exact(ours, theirs, SAVED_AT)
        runs.assert_same_tensors(ours.states[4][1], theirs.states[4][1])


def assert_moved(resumed, unbroken):
    """Assert that what was loaded is what was saved, and that training on differs only by rounding."""
    runs.assert_same_tensors(whole(resumed, "start"), whole(unbroken, SAVED_AT))
    runs.assert_close_tensors(whole(resumed, 4), whole(unbroken, 4))
    samples = [
        {(step, index) for rank in run for step, batch in rank.batches for index in batch}
        for run in (resumed, unbroken)
    ]
    assert samples[0] == {(step, index) for step, index in samples[1] if step >= SAVED_AT}
    mean_losses = [np.mean([rank.train_loss for rank in run]) for run in (resumed, unbroken)]
    assert mean_losses[0] == pytest.approx(mean_losses[1], rel=1e-6)


def _train(layout, out, source, options):
    return train(out, layout, source, **options)


def trained(layout, out, source=None, **options):
    """Run `train` on the layout's ranks, and return their results."""
    return on_ranks(layout.ranks, _train, layout, out, source, options)


def _refusal(layout, out, source, options):
    return attempt(lambda: train(out, layout, source, **options))


def refusal(layout, out, source, **options):
    """Return the error that all of the layout's ranks get."""
    errors = on_ranks(layout.ranks, _refusal, layout, out, source, options)
    assert len({re.sub(r"On rank \d+: ", "", error) for error in errors}) == 1, errors
    return errors[0]


def _twice(layout, out, options):
    return train(out, layout, **options), train(out.with_name("again"), layout, out, **options)


def assert_travels(folder, first, *others, check=assert_moved, **options):
    """Assert that a run resumes exactly on `first`, and moves to each of `others`. Return the unbroken run."""
    unbroken, resumed = zip(*on_ranks(first.ranks, _twice, first, folder / "unbroken", options), strict=True)
    assert_exact(resumed, unbroken)
    for index, layout in enumerate(others):
        check(trained(layout, folder / f"moved-{index}", folder / "unbroken", **options), unbroken)
    return unbroken


def last_checkpoint_as_source(run, folder):
    """Make `folder` a source for `train` that stands for the end of `run`."""
    (folder / f"checkpoint-{SAVED_AT}").symlink_to(run / "checkpoint-4")
    return folder


def assert_moves_after_one_resume(folder, unbroken, saved_on, target, **options):
    """Do as the refusal advises: resume on the old layout with the declaration, and move what that run saves."""
    trained(saved_on, folder / "declared", folder / "unbroken", **options)
    moved = trained(target, folder / "out", last_checkpoint_as_source(folder / "declared", folder), **options)
    runs.assert_same_tensors(whole(moved, "start"), whole(unbroken, 4))
