"""This module makes runs diverge, and compares a run that was rolled back with one that skipped the same steps."""

from paddle_resume import Diverged, Trainer
from tests.kit import runs

NAN = float("nan")


def harmed(losses=None, gradients=(), rank=None, base=Trainer):
    """Return a Trainer that multiplies the loss of each step in `losses`, and whose `gradients` steps give NaN."""

    class Harmed(base):
        def compute_loss(self, model, inputs, return_outputs=False):
            if return_outputs:
                return super().compute_loss(model, inputs, True)
            loss, step = super().compute_loss(model, inputs), self.state.global_step + 1
            if rank not in (None, self.args.process_index):
                return loss
            if step in gradients:
                loss.register_hook(lambda gradient: gradient * NAN)
            return loss * (losses or {}).get(step, 1.0)

    return Harmed


def stopped(*arguments, **options):
    """Return the `Diverged` with which the run stops, as it must."""
    try:
        runs.run(*arguments, **options)
    except Diverged as stop:
        return stop
    raise AssertionError("train() returned")


def last_logs(result):
    """Return what was logged last at each step, of each kind. A rollback logs some steps twice."""
    return {(step, *logged): logged for step, logged in result.logs}


def assert_same_end(healed, oracle):
    runs.assert_same_tensors(healed.weights, oracle.weights)
    runs.assert_same_tensors(healed.moments, oracle.moments)
    assert healed.train_loss == oracle.train_loss
    assert healed.steps[-1:] == oracle.steps[-1:]
    # A resumed run lacks the first logs, and one that was rolled back has logs of abandoned steps too.
    expected = {key: logged for key, logged in last_logs(oracle).items() if key[0] > healed.first_step}
    assert expected
    assert {key: last_logs(healed).get(key) for key in expected} == expected


def assert_heals(folder, skipped, trainer, flags=None, **options):
    """Assert that a run with rollbacks ends where one ends that skips these intervals from its start."""
    oracle = runs.run(folder / "oracle", trainer=trainer, skip_data_intervals=skipped, **options)
    healed = runs.run(folder / "out", trainer=trainer, on_divergence="rollback", **options | (flags or {}))
    assert_same_end(healed, oracle)
    return healed
