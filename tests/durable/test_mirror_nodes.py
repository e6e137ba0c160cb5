"""--checkpoint_mirror with --save_on_each_node, against a real S3 server."""

import json
import shutil
import time
from functools import partial

import paddle.distributed as dist
import pytest

from paddle_resume import MirrorError
from tests.kit import command, models, runs, s3
from tests.kit.files import flip_bit
from tests.kit.forks import attempt, on_ranks
from tests.kit.nodes import disk_of, listing, run_on
from tests.kit.preempting import at, stopped
from tests.kit.runs import assert_exact

pytestmark = pytest.mark.long

SHARDED = {"max_steps": 6, "save_steps": 2, "sharding": "stage1"}
REPLICATED = {"max_steps": 6, "save_steps": 2, "model": models.Dropping}
BEST = {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}
KEEPING_BEST = SHARDED | BEST | {"save_total_limit": 2}
SECOND_SHARD = "optimizer-00002-of-00002.safetensors"


class AfterTheFirstLook(runs.stock.TrainerCallback):
    """A first save that finds the look at the store still running may be skipped for the second."""

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == 1:
            s3.wait_for_uploads()


def pointed(port, work):
    with s3.pointed_at(port):
        return work()


def on_nodes(store, work, *arguments, count=2, **options):
    return on_ranks(count, pointed, store.port, partial(work, *arguments, **{"checkpoint_mirror": store.url} | options))


def stop_at_4(folder, seats, **options):
    with disk_of(folder, seats) as own:
        flags = {"save_on_each_node": True, "save_on_signal": True, "init_seed": 0}
        return stopped(own, "auto", callbacks=[at("on_step_end", 4)], **flags | options)


def failing(*arguments, **options):
    return attempt(lambda: run_on(*arguments, **options))


def wait_until(has_happened):
    deadline = time.monotonic() + 100
    while not has_happened():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def assert_all_exact(resumed, unbroken, step):
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert_exact(ours, theirs, step)


def tensor_requests(store, wanted):
    return [key for method, key in store.requests if method == wanted and key.endswith(".safetensors")]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    return tmp_path_factory.mktemp("shared")


@pytest.fixture(scope="module")
def unbroken(shared):
    """On one disk, and without a mirror."""
    return on_ranks(2, partial(runs.run, shared, **SHARDED))


@pytest.fixture(scope="module")
def step_4(tmp_path_factory):
    """Two disks and the store's objects, as a preempted job left them."""
    disks = tmp_path_factory.mktemp("step-4")
    with s3.serving() as store:
        assert on_nodes(store, stop_at_4, disks, "ab", **SHARDED) == [4, 4]
        return disks, {name: store.read(name) for name in store.names()}


def as_left(disks, objects, folder, store):
    for name, data in objects.items():
        store.write(name, data)
    return shutil.copytree(disks, folder / "disks")


@pytest.fixture
def disks(step_4, tmp_path, store):
    return as_left(*step_4, tmp_path, store)


def test_the_store_gets_the_checkpoint_that_one_disk_would_have_had(disks, store, shared, unbroken):
    assert not [name for name in store.names() if name.startswith(".") or "/." in name]
    assert [name for name in store.files("checkpoint-4") if "manifest" in name] == ["manifest.json"]
    assert json.loads(store.read("checkpoint-4/manifest.json"))["node"] is None
    assert command.run("verify", store.url).status == 0
    assert command.run("diff", f"{store.url}/checkpoint-4", shared / "checkpoint-4").status == 0
    assert command.run("diff", f"{store.url}/checkpoint-4", shared / "checkpoint-2").status == 1


@pytest.mark.parametrize("lost", ["ab", "a", "b"])
def test_lost_disks_resume_bit_for_bit_from_the_store(disks, store, unbroken, lost):
    for disk in lost:
        shutil.rmtree(disks / disk)
    resumed = on_nodes(store, run_on, disks, "ab", "auto", save_total_limit=1, **SHARDED)
    assert_all_exact(resumed, unbroken, 4)
    assert store.folders() == ["checkpoint-6"]
    assert not [key for key in tensor_requests(store, "PUT") if not key.startswith("checkpoint-6/")]
    assert all("checkpoint-6" in names and "checkpoint-4" not in names for names in listing(disks).values())


def test_a_damaged_shard_is_replaced_from_the_store(disks, store, unbroken):
    flip_bit(disks / "b/checkpoint-4" / SECOND_SHARD, -1)
    assert_all_exact(on_nodes(store, run_on, disks, "ab", "auto", **SHARDED), unbroken, 4)


def test_whole_disks_in_another_order_move_no_tensor(disks, store, unbroken):
    resumed = on_nodes(store, run_on, disks, "ba", "auto", **SHARDED | {"save_strategy": "no"})
    assert_all_exact(resumed, unbroken, 4)
    assert tensor_requests(store, "GET") == tensor_requests(store, "PUT") == []
    assert not [name for name in store.names() if name.startswith(".") or "/." in name]


def test_one_disk_of_two_resumes_as_a_shared_one(disks, store, unbroken):
    resumed = on_nodes(store, run_on, disks, "bb", "auto", save_on_each_node=False, **SHARDED)
    assert_all_exact(resumed, unbroken, 4)


def test_a_restart_in_another_order_uploads_what_the_store_lacks(disks, store, unbroken, tmp_path):
    for name in store.names():
        store.delete(name)
    on_nodes(store, run_on, disks, "ba", "auto", **SHARDED | {"save_strategy": "no"})
    assert store.folders() == ["checkpoint-4"]
    assert_all_exact(on_nodes(store, run_on, tmp_path / "new", "ab", "auto", **SHARDED), unbroken, 4)


@pytest.mark.parametrize("seats", ["cd", "ac"])
def test_without_the_store_and_a_whole_save_nothing_starts(disks, store, seats):
    before = listing(disks)
    store.go_away()
    for error in on_nodes(store, failing, disks, seats, "auto", checkpoint_mirror_timeout=0.01, **SHARDED):
        assert error.startswith("MirrorError")
        assert "training does not start" in error
    assert {disk: names for disk, names in listing(disks).items() if names} == before


def test_replicas_are_uploaded_once(tmp_path, store):
    options = REPLICATED | {"use_async_save": True, "callbacks": [AfterTheFirstLook]}
    unbroken = on_nodes(store, run_on, tmp_path / "first", "ab", **options)
    sent = [key for key in tensor_requests(store, "PUT") if key.startswith("checkpoint-6/")]
    assert len(sent) == len(set(sent))
    assert sum(len(store.read(key)) for key in sent if "/state-" not in key) == sum(
        len(data)
        for name, data in s3.files(tmp_path / "first/a/checkpoint-6").items()
        if name.startswith(("model-", "optimizer-"))
    )
    resumed = on_nodes(store, run_on, tmp_path / "new", "ab", f"{store.url}/checkpoint-2", **REPLICATED)
    assert_all_exact(resumed, unbroken, 2)


def past_a_hung_node(folder, **options):
    with disk_of(folder, "ab") as own:
        result = runs.build(own, save_on_each_node=True, **options)
        with pytest.raises(MirrorError) as raised:
            result.trainer.train()
    return len(result.steps), str(raised.value)


def test_a_hung_node_stalls_no_step_and_leaves_no_manifest(tmp_path, store):
    released = store.hold(lambda method, key: method == "PUT" and key.endswith(SECOND_SHARD))[1]
    ended = on_nodes(store, past_a_hung_node, tmp_path, checkpoint_mirror_timeout=1, **SHARDED)
    released.set()
    for steps, error in ended:
        assert steps == 6
        assert f"checkpoint-6 is saved, but did not reach {store.url}" in error
    assert not [name for name in store.names() if name.endswith("manifest.json")]
    on_nodes(store, run_on, tmp_path, "ab", "auto", **SHARDED)
    assert store.folders() == ["checkpoint-6"]
    assert command.run("verify", store.url).status == 0


def test_an_upload_that_one_node_cannot_finish_gives_way_to_the_newest(tmp_path, store):
    def refuse(method, key, environ):
        if method == "PUT" and key == f"checkpoint-2/{SECOND_SHARD}":
            wait_until((tmp_path / "b/checkpoint-6").exists)  # or checkpoint-4 may be the newest
            raise s3.Refusal(403, "AccessDenied", "No")

    store.hook = refuse
    first, _ = on_nodes(store, run_on, tmp_path, "ab", callbacks=[AfterTheFirstLook], **SHARDED)
    assert store.folders() == ["checkpoint-6"]
    assert command.run("verify", store.url).status == 0
    assert any("checkpoint-2 is not mirrored. On rank 1" in warning for warning in first.warnings)


def with_a_damaged_shard(folder, **options):
    class Damage(runs.stock.TrainerCallback):
        def on_checkpoint_committed(self, args, state, control, checkpoint, **kwargs):
            if dist.get_rank():
                flip_bit(checkpoint.path / SECOND_SHARD, -1)

    return failing(folder, "ab", callbacks=[Damage], **options)


def test_a_shard_that_fails_its_checksum_is_not_mirrored(tmp_path, store):
    for error in on_nodes(store, with_a_damaged_shard, tmp_path, **SHARDED | {"max_steps": 2}):
        assert error.startswith("MirrorError")
        assert SECOND_SHARD in error
    assert not [name for name in store.names() if name.endswith("manifest.json")]


def until_uploaded(folder, **options):
    """Each step waits for the upload, so that no checkpoint is skipped."""

    class Patient(runs.stock.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            s3.wait_for_uploads()

    with disk_of(folder, "ab") as own:
        flags = {"save_on_each_node": True, "save_on_signal": True, "init_seed": 0}
        return stopped(own, "auto", callbacks=[Patient, at("on_step_end", 5)], **flags | options)


@pytest.fixture(scope="module")
def best_of_2(tmp_path_factory):
    """The unbroken run, then two disks and the store's objects as a job left them at step 5."""
    folder = tmp_path_factory.mktemp("best")
    unbroken = on_ranks(2, partial(runs.run, folder / "shared", **KEEPING_BEST))
    with s3.serving() as store:
        assert on_nodes(store, until_uploaded, folder / "disks", **KEEPING_BEST) == [5, 5]
        assert store.folders() == ["checkpoint-2", "checkpoint-5"]
        return unbroken, folder / "disks", {name: store.read(name) for name in store.names()}


@pytest.mark.parametrize(
    ("lost", "by_url"), [(["a", "b"], False), (["b"], False), (["b/checkpoint-2"], False), (["a", "b"], True)]
)
def test_the_best_checkpoint_comes_along_and_stays_in_the_store(best_of_2, tmp_path, store, lost, by_url):
    unbroken, *left = best_of_2
    disks = as_left(*left, tmp_path, store)
    for folder in lost:
        shutil.rmtree(disks / folder)
    assert_all_exact(on_nodes(store, run_on, disks, "ab", store.url if by_url else "auto", **KEEPING_BEST), unbroken, 5)
    assert store.folders() == ["checkpoint-2", "checkpoint-6"]


def test_a_best_checkpoint_that_is_whole_on_the_disks_is_not_downloaded(best_of_2, tmp_path, store):
    unbroken, *left = best_of_2
    assert_all_exact(
        on_nodes(store, run_on, as_left(*left, tmp_path, store), "ba", "auto", **KEEPING_BEST), unbroken, 5
    )
    assert tensor_requests(store, "GET") == []


def test_a_best_checkpoint_that_is_whole_nowhere_is_replaced_with_a_warning(best_of_2, tmp_path, store):
    _, disks, objects = best_of_2
    disks = as_left(
        disks, {name: data for name, data in objects.items() if "checkpoint-2" not in name}, tmp_path, store
    )
    shutil.rmtree(disks / "b")
    for resumed in on_nodes(store, run_on, disks, "ab", "auto", **KEEPING_BEST):
        assert [step for step, *_ in resumed.steps] == [6]
        assert any("checkpoint-2, is not whole on the disks" in warning for warning in resumed.warnings)


def test_an_earlier_download_on_another_node_is_not_resumed(disks, store, unbroken, tmp_path):
    command.save(tmp_path / "new/b/downloaded", 4, sequence=99)
    resumed = on_nodes(store, run_on, tmp_path / "new", "ab", f"{store.url}/checkpoint-4", **SHARDED)
    assert_all_exact(resumed, unbroken, 4)


def test_four_ranks_on_three_disks_resume_on_two_new_ones(tmp_path, store):
    options = SHARDED | {"sharding_parallel_degree": 2}
    unbroken = on_ranks(4, partial(runs.run, tmp_path / "shared", **options))
    assert on_nodes(store, stop_at_4, tmp_path / "old", "abcc", count=4, **options) == [4] * 4
    assert_all_exact(on_nodes(store, run_on, tmp_path / "new", "abab", "auto", count=4, **options), unbroken, 4)
