"""A running train() can be put back to a checkpoint, and then does again what the unbroken run did."""

import pytest

from paddle_resume import CheckpointError, CheckpointNotFoundError
from tests.kit import data
from tests.kit.forks import on_ranks
from tests.kit.hosted import stock
from tests.kit.runs import assert_exact, build, moments_of, run, weights_of

LEFT_OVER = {"sampler": "paddle", "gradient_accumulation_steps": 4, "save_strategy": "epoch", "num_train_epochs": 4}


class Events(stock.TrainerCallback):
    def __init__(self):
        self.epoch_ends = []

    def on_epoch_end(self, args, state, control, **kwargs):
        self.epoch_ends.append(state.global_step)


def restored(out, moves, resume=None, **options):
    """Train, and restore `checkpoint` at each `(step, checkpoint)` in turn. Record only what follows the last."""
    moves = list(moves)

    class Restores(Events):
        def on_step_end(self, args, state, control, **kwargs):
            if moves and moves[0][0] == state.global_step:
                for recorded in (result.batches, result.steps, result.logs, self.epoch_ends):
                    recorded.clear()
                result.trainer._train_session.restore(moves.pop(0)[1])
                result.first_step = state.global_step

    result = build(out, callbacks=[Restores], **options)
    trainer = result.trainer
    result.train_loss = trainer.train(resume).training_loss
    result.weights, result.moments = weights_of(trainer.model), moments_of(trainer.model, trainer.optimizer)
    assert not moves
    return result


def epoch_ends(result):
    return next(each.epoch_ends for each in result.trainer.callback_handler.callbacks if isinstance(each, Events))


@pytest.mark.parametrize(
    ("options", "moves"),
    [
        pytest.param({}, [(5, 2)], id="within an epoch"),
        pytest.param({}, [(12, 6)], id="from the last step to the end of an epoch"),
        pytest.param({}, [(3, 12)], id="to the end of the run"),
        pytest.param({"use_async_save": True}, [(9, 4), (11, 1), (6, 5)], id="again and again"),
        pytest.param(LEFT_OVER, [(4, 1)], id="left-over batches"),
        pytest.param({"data": data.Stateful, "max_steps": 14}, [(13, 4)], id="a stream"),
    ],
)
def test_a_resumed_run_that_restores_again_ends_where_the_unbroken_one_does(tmp_path, options, moves):
    saved = tmp_path / "unbroken"
    unbroken = run(saved, callbacks=[Events], **options)
    paths = [(step, saved / f"checkpoint-{target}") for step, target in moves]
    again = restored(tmp_path / "again", paths, saved / "checkpoint-2", init_seed=1, **options)
    last = moves[-1][1]
    assert_exact(again, unbroken, last)
    is_saved_after_the_event = options.get("save_strategy") == "epoch"
    assert epoch_ends(again) == [step for step in epoch_ends(unbroken) if step >= last + is_saved_after_the_event]


def test_so_does_a_fresh_run_that_goes_back_to_its_own_checkpoint(tmp_path):
    out = tmp_path / "again"
    again = restored(out, [(8, out / "checkpoint-3")], use_async_save=True)
    assert_exact(again, run(tmp_path / "unbroken"), 3)


def go_back_with_sharding(folder):
    options = {"sharding": "stage1", "max_grad_norm": 0, "use_async_save": True}
    again = restored(folder / "again", [(5, folder / "again/checkpoint-2")], **options)
    return again, run(folder / "unbroken", **options)


def test_so_do_two_ranks(tmp_path):
    for again, unbroken in on_ranks(2, go_back_with_sharding, tmp_path):
        assert_exact(again, unbroken, 2)


def test_a_restore_needs_a_running_loop_and_a_checkpoint(tmp_path):
    with pytest.raises(CheckpointNotFoundError, match="names no checkpoint"):
        restored(tmp_path, [(1, "auto")], save_strategy="no")
    with pytest.raises(CheckpointError, match="only while train"):
        run(tmp_path, max_steps=1).trainer._train_session.restore("auto")
