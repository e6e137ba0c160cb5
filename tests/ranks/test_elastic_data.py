"""On any number of ranks, each sample of an epoch is trained on once."""

from functools import partial

import pytest
from paddlenlp.trainer import TrainerCallback

from tests.kit import data, models
from tests.kit.forks import in_new_process, job
from tests.kit.jobs import attempt
from tests.kit.runs import assert_exact, run

LENGTH = 90
COMMON = {"model": models.Smooth, "data": partial(data.Points, LENGTH), "num_train_epochs": 1, "logging_steps": 100}
STREAM = {"data": partial(data.Stream, LENGTH), "max_steps": 14}
STATEFUL = {"data": partial(data.ReadOnce, LENGTH), "max_steps": 14}
DROP = {"dataloader_drop_last": True}
CASES = {
    "default, dropping, in a worker": DROP | {"dataloader_num_workers": 1},
    "paddle": {"sampler": "paddle"},
    "pretraining": {"sampler": "pretraining"},
    "stream": STREAM,
    "stateful, dropping": STATEFUL | DROP,
    "stateful, in workers": STATEFUL | {"dataloader_num_workers": 2},
}
# The ranks, their batch size and the global one, and the step from which the next hop resumes.
HOPS = [(2, 4, 8, 2), (1, 3, 9, 4), (3, 4, 24, 5)]


def stop_at(step):
    """A callback, since --max_steps would change the schedule."""

    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop |= state.global_step == step

        def on_epoch_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    return Stop


def hop(folder, number):
    _, size, total, step = HOPS[number]
    is_last, results = number == len(HOPS) - 1, {}
    for name, case in CASES.items():
        options = COMMON | case | {"per_device_train_batch_size": size, "global_batch_size": total, "save_steps": step}
        options["callbacks"] = [stop_at(None if is_last else step)]
        results[name] = run(folder / name, "auto", **options)
        if is_last:
            results[name, "again"] = run(folder / name, "auto", save_strategy="no", **options)
    return results | {"refused": attempt(lambda: run(folder / "refused", global_batch_size=18))}


def hops(folder):
    return [job(ranks, partial(hop, folder, number)) for number, (ranks, *_) in enumerate(HOPS)]


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    ended = in_new_process(hops, tmp_path_factory.mktemp("elastic-data"))
    assert [rank.result for ranks in ended for rank in ranks if rank.status] == []
    return [[rank.result for rank in ranks] for ranks in ended]


@pytest.mark.parametrize("name", CASES)
def test_each_sample_reaches_a_step_once(chain, name):
    steps = data.trained([[rank[name] for rank in ranks] for ranks in chain])
    assert [len(step) for step in steps[:6]] == [8, 8, 9, 9, 24, 24]
    data.assert_each_once(steps, LENGTH, 24, "dropping" in name)


@pytest.mark.parametrize("name", CASES)
def test_a_plain_resume_after_the_changes_is_exact(chain, name):
    for rank in chain[-1]:
        assert_exact(rank[name, "again"], rank[name], HOPS[-1][-1])


def test_a_global_batch_that_does_not_divide_is_refused_on_every_rank(chain):
    for rank in chain[0]:
        assert rank["refused"].endswith("Use --global_batch_size 16 or 24, or --per_device_train_batch_size 3.")
