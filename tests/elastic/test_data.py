"""On any ranks, each sample of an epoch is trained on once. The jobs share a process, since imports are slow."""

from collections import Counter
from functools import cache, partial

import pytest
from paddle import nn
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import LayerDesc, PipelineLayer
from paddlenlp.trainer import TrainerCallback
from paddlenlp.trainer import trainer as host

from paddle_resume import Trainer
from paddle_resume.state import topology
from tests.kit import data, models
from tests.kit.evaluating import EVALUATING, ReadsOn, losses
from tests.kit.forks import attempt, in_new_process, job
from tests.kit.runs import assert_exact, run

LENGTH = 90
COMMON = {"model": models.Smooth, "data": partial(data.Points, LENGTH), "num_train_epochs": 1, "logging_steps": 100}
STREAM = {"data": partial(data.Stream, LENGTH), "max_steps": 14}
STATEFUL = {"data": partial(data.ReadOnce, LENGTH), "max_steps": 14}
DROP = {"dataloader_drop_last": True}
CHAINS = {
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
    for name, case in CHAINS.items():
        options = COMMON | case | {"per_device_train_batch_size": size, "global_batch_size": total, "save_steps": step}
        options["callbacks"] = [stop_at(None if is_last else step)]
        results[name] = run(folder / "hops" / name, "auto", **options)
        if is_last:
            results[name, "again"] = run(folder / "hops" / name, "auto", save_strategy="no", **options)
    return results | {"refused": attempt(lambda: run(folder / "refused", global_batch_size=18))}


# Ranks that work on the same samples: --distributed_dataloader, and batches that wait for a pipeline.

INDEX_OF = {float(data.sample(index)["labels"][0]): index for index in range(60)}


class Stages(PipelineLayer):
    def __init__(self):
        layers = [
            LayerDesc(nn.Linear, 4, 8),
            LayerDesc(nn.Tanh),
            LayerDesc(nn.Linear, 8, 8),
            LayerDesc(nn.Linear, 8, 1),
        ]
        super().__init__(layers, loss_fn=nn.MSELoss(), topology=fleet.get_hybrid_communicate_group().topology())
        self.taken = []

    def _prepare_pipeline_inputs_func(self, batches):
        self.taken.append([INDEX_OF[float(label)] for batch in batches for label in batch["labels"]])
        return [[batch.pop(key) for batch in batches] for key in ("x", "labels")]


class Script(Trainer):
    def __init__(self, args, train_dataset, eval_dataset, **rest):
        super().__init__(args=args, train_dataset=train_dataset if args.should_load_dataset else None, **rest)


class FreezesOnTheLastStage(TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == 1 and args.pipeline_parallel_rank == 1:
            model.parameters()[-1].stop_gradient = True


class Unreadable(data.Points):
    def __getitem__(self, index):
        if len(self.reads) == 5:
            raise OSError("the disk is gone")
        return super().__getitem__(index)


PIPELINE = {
    "model": Stages,
    "trainer": Script,
    "pipeline_parallel_degree": 2,
    "pipeline_parallel_config": "disable_batch_p2p_comm disable_partial_send_recv",
    "per_device_train_batch_size": 2,
    "global_batch_size": 6,  # Fleet takes the accumulation from the first arguments of a process
    "max_steps": 5,
}
ONE_READER = {"distributed_dataloader": True}
QUIET = {"save_strategy": "no"}
# 11 batches: two wait after the first epoch, and the second's left-over ones set the pipeline off between steps.
QUEUED = {"sampler": "paddle", "max_steps": 7}
CASES = {
    "default": {"data": partial(data.Points, noisy=True), "save_steps": 2},
    "stateful stream": {"data": data.Stateful, "save_steps": 2},
    "queued": QUEUED | {"save_steps": 4},
    "queued, at epoch ends": QUEUED | {"save_strategy": "epoch"},
}
# From which run and step, and whether with the flag. Each case's own run has it.
RESUMES = {
    "default": [("default", 2, {}), ("default-2", 4, ONE_READER)],
    "stateful stream": [("stateful stream", 2, {}), ("stateful stream-2", 4, ONE_READER)],
    "queued": [("queued", 4, ONE_READER)],
    "queued, at epoch ends": [("queued, at epoch ends", 3, {}), ("queued, at epoch ends-3", 6, ONE_READER)],
}


def observed(*args, **options):
    result = run(*args, **options)
    result.reads = getattr(result.trainer.train_dataset, "reads", [])
    result.taken = getattr(result.trainer.model, "taken", None)
    result.frozen = [name for name, tensor in result.trainer.model.named_parameters() if tensor.stop_gradient]
    return result


def two_stages(folder):
    found = {}
    for name, case in CASES.items():
        options = PIPELINE | case
        unbroken = observed(folder / name, **options | ONE_READER)
        found[name] = unbroken, []
        for source, step, flag in RESUMES[name]:
            again = observed(folder / f"{name}-{step}", folder / source / f"checkpoint-{step}", **options | flag)
            found[name][1].append((step, again))
    run(folder / "frozen", callbacks=[FreezesOnTheLastStage], **PIPELINE | {"max_steps": 2, "save_steps": 2})
    wider = PIPELINE | QUEUED | ONE_READER | QUIET | {"per_device_train_batch_size": 3, "global_batch_size": 9}
    return found | {
        "wider": observed(folder / "scratch", folder / "queued/checkpoint-4", **wider),
        "unreadable": attempt(lambda: run(folder / "scratch", data=Unreadable, **PIPELINE | ONE_READER | QUIET)),
        "other data": attempt(
            lambda: run(folder / "scratch", folder / "default/checkpoint-2", data=data.Stream, **PIPELINE | ONE_READER)
        ),
    }


def tensor_and_pipeline(folder):
    options = PIPELINE | ONE_READER | QUIET | {"tensor_parallel_degree": 2}
    sources = {"queued": "checkpoint-4", "queued, at epoch ends": "checkpoint-6", "stateful stream": "checkpoint-4"}
    found = {
        name: observed(folder / "scratch", folder / name / source, **CASES[name] | options | {"max_steps": 8})
        for name, source in sources.items()
    }
    return found | {"frozen": observed(folder / "scratch", folder / "frozen", **options | {"max_steps": 2})}


class CountsTokens(models.Smooth):
    def forward(self, x, labels, input_ids):
        return super().forward(x, labels)


COUNTING = {
    "model": CountsTokens,
    "trainer": Script,
    "data": partial(data.Points, 50),
    "collate": lambda samples: (batch := data.collate(samples)) | {"input_ids": batch["index"] + 1},
    "count_trained_tokens": True,
    "max_steps": 6,
}


def tensor_and_data(folder):
    options = COUNTING | ONE_READER | {"tensor_parallel_degree": 2}
    first = run(folder / "counting", global_batch_size=16, save_steps=1, **options | {"max_steps": 1})
    second = run(folder / "counting", "auto", per_device_train_batch_size=3, **options | {"max_steps": 3})
    return topology.tensor_parallel().rank, first, second


def evaluations(folder):
    options = EVALUATING | ONE_READER | {"trainer": ReadsOn, "model": models.Smooth, "tensor_parallel_degree": 2}
    unbroken = run(folder / "evaluating", max_steps=4, **options)
    return unbroken, run(folder / "scratch", folder / "evaluating/checkpoint-2", max_steps=4, **options | QUIET)


def all_jobs(folder):
    # Otherwise each Trainer would connect a new group of ranks, which takes longer than its run.
    host.init_dataloader_comm_group = cache(host.init_dataloader_comm_group)
    works = [(2, two_stages), (4, tensor_and_pipeline), (4, tensor_and_data), (2, evaluations)]
    works += [(ranks, partial(hop, number=number)) for number, (ranks, *_) in enumerate(HOPS)]
    return [job(ranks, partial(work, folder), timeout=120) for ranks, work in works]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("elastic-data")


@pytest.fixture(scope="module")
def jobs(folder):
    ended = in_new_process(all_jobs, folder)
    assert [rank.result for ranks in ended for rank in ranks if rank.status] == []
    return [[rank.result for rank in ranks] for ranks in ended]


@pytest.fixture
def chain(jobs):
    return jobs[-len(HOPS) :]


@pytest.mark.parametrize("name", CHAINS)
def test_each_sample_reaches_a_step_once(chain, name):
    steps = data.trained([[rank[name] for rank in ranks] for ranks in chain])
    assert [len(step) for step in steps[:6]] == [8, 8, 9, 9, 24, 24]
    data.assert_each_once(steps, LENGTH, 24, "dropping" in name)


@pytest.mark.parametrize("name", CHAINS)
def test_a_plain_resume_after_the_changes_is_exact(chain, name):
    for rank in chain[-1]:
        assert_exact(rank[name, "again"], rank[name], HOPS[-1][-1])


def test_a_global_batch_that_does_not_divide_is_refused_on_every_rank(chain):
    for rank in chain[0]:
        assert rank["refused"].endswith("Use --global_batch_size 16 or 24, or --per_device_train_batch_size 3.")


@pytest.mark.parametrize("name", CASES)
def test_a_pipeline_resumes_exactly_with_the_flag_and_without(jobs, name):
    for rank in jobs[0]:
        unbroken, resumed = rank[name]
        assert unbroken.steps[-1][0] == (PIPELINE | CASES[name])["max_steps"]
        for step, result in resumed:
            assert_exact(result, unbroken, step)


# The check reads the last batch again. The stream is in its second epoch, and goes back to after its first batch.
@pytest.mark.parametrize(("name", "checked"), [("default", 2), ("stateful stream", 4)])
def test_only_one_rank_reads_and_it_replays_nothing(jobs, name, checked):
    first, second = (rank[name][1][-1][1] for rank in jobs[0])
    assert (first.reads[checked:], second.reads) == (first.seen, [])


def test_what_fails_on_the_reading_rank_is_raised_on_the_others(jobs):
    first, second = jobs[0]
    assert first["unreadable"] == "OSError: the disk is gone"
    assert second["unreadable"].startswith("CheckpointError: Rank 0, which reads the data")
    assert second["unreadable"].endswith("OSError: the disk is gone")
    assert all(rank["other data"].startswith("IncompatibleCheckpointError") for rank in jobs[0])


@pytest.mark.parametrize(
    ("job_number", "name", "case", "passes"),
    [
        (0, "wider", "queued", 4),
        (1, "queued", "queued", 4),
        (1, "queued, at epoch ends", "queued, at epoch ends", 6),
        (1, "stateful stream", "stateful stream", 4),
    ],
)
def test_waiting_batches_are_trained_on_by_another_layout_or_batch(jobs, job_number, name, case, passes):
    unbroken, _ = jobs[0][0][case]
    for rank in jobs[job_number]:
        taken = [index for each in unbroken.taken[:passes] + rank[name].taken for index in each]
        assert Counter(taken[:44]) == dict.fromkeys(range(22), 2)


def test_what_a_callback_froze_on_a_later_stage_stays_frozen_on_another_layout(jobs):
    assert sorted(len(rank["frozen"].frozen) for rank in jobs[1]) == [0, 0, 1, 1]


def test_tensor_ranks_share_samples_and_count_their_tokens_once(folder, jobs):
    last = run(folder / "counting", "auto", **COUNTING | QUIET | {"per_device_train_batch_size": 8})
    assert int(last.trainer.trained_tokens) == 16 + 2 * 6 + 3 * 8
    for seat in range(2):
        hops = zip(*((first, second) for rank, first, second in jobs[2] if rank == seat), strict=True)
        steps = data.trained([*hops, [last]])
        assert [len(step) for step in steps] == [16, 6, 6, 8, 8, 8]
        data.assert_each_once(steps, 50, 8)


def test_a_kept_evaluation_iterator_reads_on_where_only_one_rank_has_the_data(jobs):
    for unbroken, resumed in jobs[3]:
        assert len(losses(unbroken)) == 4
        assert_exact(resumed, unbroken, 2)
