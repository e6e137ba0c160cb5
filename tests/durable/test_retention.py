"""Retention rules that combine, by themselves and in paddle-resume prune."""

import itertools
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_resume import CheckpointError, formats
from paddle_resume.core.manifest import Metric
from paddle_resume.manager import Retention
from paddle_resume.manager.manager import CheckpointManager, Rotation
from paddle_resume.storage import FolderStore
from paddle_resume.storage.commit import wait_for_deletions
from tests.kit.command import ok, run, save
from tests.kit.stores import described

pytestmark = pytest.mark.quick

# In the order of saving: after a roll-back, steps go down.
HISTORIES = st.lists(
    st.tuples(st.integers(0, 30), st.none() | st.integers(-3, 3)), min_size=1, max_size=12, unique_by=lambda x: x[0]
)


@given(HISTORIES, st.integers(0, 4), st.integers(0, 6), st.integers(0, 3), st.booleans())
def test_rotating_after_each_save_leaves_what_any_one_rule_keeps(history, limit, every, best, greater):
    rules, held = Retention.from_options(limit, keep_every=every, keep_best=best), []
    for step, value in history:
        held.insert(0, described(str(step), step, None if value is None else Metric("m", value, greater)))
        held = [each for each in held if each.name in rules.reasons(held)]

    steps = [step for step, _ in history]
    expected = set(steps[-max(limit, 1) :] if limit or every or best else steps)
    expected |= {step for step in steps if every and step % every == 0}
    scores = [(-value if greater else value, at, step) for at, (step, value) in enumerate(history) if value is not None]
    expected |= {score[2] for score in scores if sum(other < score for other in scores) < best}
    assert {each.step for each in held} == expected


@settings(max_examples=12, deadline=None, derandomize=True)
@given(
    st.lists(st.sampled_from([1, 1, 1, 2, 0, -3]), min_size=6, max_size=12),
    st.integers(0, 3),
    st.integers(1, 3),
    st.integers(0, 2),
)
def test_not_reading_what_stays_for_good_deletes_the_same(strides, limit, every, best):
    rules = Retention.from_options(limit, keep_every=every, keep_best=best)
    with tempfile.TemporaryDirectory() as folder:
        quick, thorough = FolderStore(Path(folder, "quick")), FolderStore(Path(folder, "thorough"))
        rotation = Rotation(quick)
        for sequence, step in enumerate(itertools.accumulate(strides, initial=40), 1):
            for store in (quick, thorough):
                save(store.location, step, sequence=sequence, metric=Metric("m", sequence * 5 % 17))
            rotation.rotate(rules, step)
            CheckpointManager(thorough).rotate(rules)
            wait_for_deletions()
            assert sorted(os.listdir(quick.location)) == sorted(os.listdir(thorough.location))


def test_a_rotation_reads_only_the_last_few_of_many_kept_checkpoints(tmp_path, monkeypatch):
    rotation, rules, read = Rotation(FolderStore(tmp_path)), Retention.from_options(2, keep_every=1), []
    for step in range(1, 21):
        save(tmp_path, step)
    rotation.rotate(rules, 20)
    save(tmp_path, 21)
    monkeypatch.setattr(formats, "describe", lambda path, real=formats.describe: read.append(path.name) or real(path))
    rotation.rotate(rules, 21)
    assert sorted(read) == [f"checkpoint-{step}" for step in range(18, 22)]


def test_a_pinned_checkpoint_that_another_rule_keeps_takes_no_place_within_the_limit():
    held = [described(f"checkpoint-{step}", step, Metric("loss", step)) for step in (4, 3, 2, 1)]
    assert [name[-1] for name in Retention.from_options(2, {"checkpoint-1"}).reasons(held)] == ["4", "1"]
    assert [name[-1] for name in Retention.from_options(2, {"checkpoint-1"}, keep_best=1).reasons(held)] == [*"431"]


def test_values_of_another_metric_are_not_compared():
    metrics = [None, Metric("accuracy", 0.5, True), Metric("accuracy", 0.6, True), Metric("loss", 9)]
    held = [described(str(age), 9 - age, metric) for age, metric in enumerate(metrics)]
    assert Retention.from_options(keep_best=1).reasons(held) == {"0": "newest", "2": "best"}


@pytest.mark.parametrize("rule", [{"keep_every": -1}, {"keep_best": 1.5}, {"keep_best": "2"}], ids=str)
def test_a_bad_rule_is_named(rule):
    with pytest.raises(CheckpointError, match=f"{next(iter(rule))} must be"):
        Retention.from_options(**rule)


def test_prune_follows_the_runs_own_rules_unless_told_otherwise(tmp_path):
    own = {"arguments": {"save_keep_every": 3, "save_keep_best": 1}}
    for step, loss in enumerate([5, 1, 4, 2, 6, 7, 8], 1):
        save(tmp_path, step, metric=Metric("loss", loss), metadata=own)

    def kept(*options):
        return {int(each["path"][-1]): each["reason"] for each in ok("prune", tmp_path, *options)["keep"]}

    assert kept() == {7: "newest", 6: "a multiple of 3", 3: "a multiple of 3", 2: "best"}
    assert list(kept("--keep", 3)) == [7, 6, 5, 3, 2], "a new limit does not cost what was kept for good"
    assert list(kept("--keep-every", 0, "--keep-best", 2, "--yes")) == [7, 4, 2]
    assert sorted(path.name[-1] for path in tmp_path.iterdir()) == ["2", "4", "7"]


def test_prune_does_not_rank_checkpoints_without_a_metric(tmp_path):
    paths = [save(tmp_path, step) for step in (1, 2)]
    assert "was saved with a metric" in run("prune", tmp_path, "--keep-best", 1, "--yes").err
    assert all(path.exists() for path in paths)
