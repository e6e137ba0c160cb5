"""What PaddleNLP's own training scripts do to their data around a resume."""

import json
from functools import partial

import numpy as np
import pytest
from paddlenlp.datasets import IterDataset, ZeroPaddingIterableDataset
from paddlenlp.trl.llm_utils import ZeroPaddingIterDatasetCallback

from paddle_resume import IncompatibleCheckpointError
from tests.kit import data, models
from tests.kit.evaluating import EVALUATING, ReadsOn, losses
from tests.kit.runs import assert_exact, assert_same_tensors, run

STEPS = {"max_steps": 9, "per_device_train_batch_size": 2}


def lazy(skipped=None, length=10):
    stream = IterDataset(range(length))
    return (stream if skipped is None else stream.skip(skipped)).map(data.sample)


def packed(skipped=None):
    def record(index):
        return dict.fromkeys(("input_ids", "labels"), [index] * (1 + index % 3))

    stream = IterDataset(range(20))
    return ZeroPaddingIterableDataset((stream if skipped is None else stream.skip(skipped)).map(record), None, 5)


def collate_packs(packs):
    return data.collate([data.sample(sum(pack["input_ids"])) for pack in packs])


PACKED = STEPS | {"collate": collate_packs, "callbacks": [ZeroPaddingIterDatasetCallback]}


def packed_until(checkpoint):
    return json.loads((checkpoint / "trainer_state.json").read_text())["trial_params"]["zero_padding_global_step"]


@pytest.mark.parametrize("step", [2, 7], ids=["first epoch", "second epoch"])
def test_a_script_that_skips_the_consumed_samples_itself_resumes_exactly(tmp_path, step):
    unbroken = run(tmp_path, data=lazy, **STEPS)
    skipping = {"data": partial(lazy, 2 * step), "ignore_data_skip": True}
    assert_exact(run(tmp_path / "resumed", tmp_path / f"checkpoint-{step}", **skipping, **STEPS), unbroken, step)


def test_so_does_one_that_packs_them_and_is_resumed_twice(tmp_path):
    unbroken = run(tmp_path / "0", data=packed, **PACKED)
    for earlier, step in enumerate([2, 7]):
        checkpoint = tmp_path / f"{earlier}/checkpoint-{step}"
        skipping = {"data": partial(packed, packed_until(checkpoint)), "ignore_data_skip": True}
        assert_exact(run(tmp_path / f"{earlier + 1}", checkpoint, **skipping, **PACKED), unbroken, step)


@pytest.mark.parametrize(("skipped", "workers"), [(3, 0), (4, 2)], ids=["another count", "other workers"])
def test_a_skip_that_the_cursor_cannot_replace_stays(tmp_path, skipped, workers):
    run(tmp_path, data=lazy, **STEPS | {"max_steps": 2})
    options = {"data": partial(lazy, skipped), "ignore_data_skip": True, "dataloader_num_workers": workers}
    assert run(tmp_path, "auto", **options, **STEPS | {"max_steps": 3}).seen == [skipped, skipped + 1]


@pytest.mark.parametrize("skipped", [12, None], ids=["the script skips again", "it does not"])
def test_the_resume_after_one_with_such_a_skip_goes_on_where_that_left_off(tmp_path, skipped):
    def start(steps, skipped, **more):
        options = {"data": partial(lazy, skipped, 100), "ignore_data_skip": bool(skipped), "max_steps": steps}
        return run(tmp_path, "auto", **STEPS | options | more)

    start(4, None, dataloader_num_workers=2)
    second = start(6, 8)
    assert second.seen == [8, 9, 10, 11]
    assert any("own skip of 8 samples stays" in warning for warning in second.warnings)
    for steps, skips, seen in [(7, skipped, [12, 13]), (8, None, [14, 15])]:
        later = start(steps, skips)
        assert (later.seen, later.warnings) == (seen, [])


PRETRAINING = {"sampler": "pretraining", "lr_scheduler_type": "constant", "gradient_accumulation_steps": 2}


@pytest.mark.parametrize(("length", "step"), [(24, 3), (20, 2), (64, 2)], ids=["used up", "longer", "shorter"])
def test_pretraining_goes_on_in_a_dataset_that_is_sized_by_max_steps(tmp_path, length, step):
    run(tmp_path / "out", data=partial(data.Points, length), max_steps=step, **PRETRAINING)
    options = {"data": partial(data.Points, 40), "max_steps": 7} | PRETRAINING
    resumed, unbroken = run(tmp_path / "out", "auto", **options), run(tmp_path / "unbroken", **options)
    assert resumed.seen == unbroken.seen[8 * step :] == (np.arange(8 * step, 56) % 40).tolist()
    assert_same_tensors(resumed.weights, unbroken.weights)
    assert any(f"had {length} samples, and now has 40" in warning for warning in resumed.warnings)


@pytest.mark.parametrize(("before", "now"), [(40, 16), (16, 40)], ids=["it ends before the place", "second epoch"])
def test_but_not_where_the_place_means_nothing_in_it(tmp_path, before, now):
    run(tmp_path, data=partial(data.Points, before), max_steps=3, **PRETRAINING)
    with pytest.raises(IncompatibleCheckpointError, match=rf"{before} samples.* {now}"):
        run(tmp_path, "auto", data=partial(data.Points, now), max_steps=5, **PRETRAINING)


# The weights stand still, so that a loss tells which batch it is of.
READING_ON = EVALUATING | {"trainer": ReadsOn, "max_steps": 6, "learning_rate": 0.0, "model": models.Smooth}


@pytest.mark.parametrize("workers", [0, 1])
def test_an_evaluation_iterator_that_the_script_keeps_reads_on_after_two_resumes(tmp_path, workers):
    options = READING_ON | {"dataloader_num_workers": workers}
    unbroken = run(tmp_path / "0", **options)
    assert len(set(losses(unbroken))) == 5
    for earlier, step in enumerate([1, 3, 5]):
        resumed = run(tmp_path / f"{earlier + 1}", tmp_path / f"{earlier}/checkpoint-{step}", **options)
        assert_exact(resumed, unbroken, step)


def test_it_is_not_moved_twice_when_the_same_trainer_resumes(tmp_path):
    unbroken = run(tmp_path / "unbroken", **READING_ON)
    result = run(tmp_path / "out", **READING_ON | {"max_steps": 3})
    result.trainer.args.max_steps = 6
    result.trainer.train("auto")
    assert losses(result) == losses(unbroken)


def test_it_starts_over_at_another_batch_size(tmp_path):
    run(tmp_path / "out", **READING_ON | {"max_steps": 3})
    options = READING_ON | {"per_device_eval_batch_size": 2}
    assert losses(run(tmp_path / "out", "auto", **options)) == losses(run(tmp_path / "fresh", **options))[:3]
