"""A script saves from a callback, before the host has logged and evaluated that step."""

import pytest

from paddle_resume import Trainer
from tests.kit.hosted import stock
from tests.kit.runs import assert_exact, checkpoints, run


def saving_in(event):
    class Saving(Trainer):
        def train(self, *args, **kwargs):
            def save(callback, args, state, control, model, **kwargs):
                self._save_checkpoint(model)

            self.add_callback(type("Save", (stock.TrainerCallback,), {event: save}))
            return super().train(*args, **kwargs)

    return Saving


def test_the_running_loss_includes_the_step_that_has_just_ended(tmp_path):
    options = {"trainer": saving_in("on_step_end"), "save_strategy": "no", "max_steps": 3}
    unbroken = run(tmp_path / "unbroken", **options)
    assert_exact(run(tmp_path / "resumed", tmp_path / "unbroken/checkpoint-2", **options), unbroken, 2)


BY_EPOCHS = {"logging_strategy": "epoch", "evaluation_strategy": "epoch"}


@pytest.mark.parametrize(
    ("event", "options"),
    [
        ("on_step_end", {"evaluation_strategy": "steps", "eval_steps": 2, "max_steps": 7}),
        ("on_epoch_end", BY_EPOCHS),
        ("on_epoch_end", BY_EPOCHS | {"gradient_accumulation_steps": 4, "sampler": "paddle"}),
    ],
    ids=["steps", "epochs", "left-over batches"],
)
def test_the_resume_begins_with_the_log_and_the_evaluation_that_were_due(tmp_path, event, options):
    options = options | {"trainer": saving_in(event), "save_strategy": "no"}
    unbroken = run(tmp_path / "unbroken", **options)
    assert len(checkpoints(tmp_path / "unbroken")) >= 2
    for checkpoint in checkpoints(tmp_path / "unbroken"):
        resumed = run(tmp_path / checkpoint.name, checkpoint, **options)
        step = int(checkpoint.name.partition("-")[2])
        assert_exact(resumed, unbroken, step)
        assert resumed.logs == [log for log in unbroken.logs if log[0] >= step]
