"""--save_on_each_node, on ranks that do not share a disk."""

import json
import os
import re
import shutil
from functools import partial
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from safetensors.numpy import load_file

from paddle_resume import IncompatibleCheckpointError, get_last_checkpoint, open_checkpoint
from paddle_resume.distributed.fleet import ranks
from paddle_resume.engine import reading
from paddle_resume.storage import commit, node_contents
from tests.kit import command, layouts, llms, models, s3
from tests.kit.files import flip_bit
from tests.kit.forks import attempt, on_ranks
from tests.kit.layouts import LAYOUTS
from tests.kit.nodes import disk_of, listing, run_on
from tests.kit.preempting import at, stopped
from tests.kit.runs import assert_exact, assert_same_tensors, run, run_stock
from tests.kit.stores import before

SHARDED = {"max_steps": 6, "save_steps": 2, "sharding": "stage1"}
REPLICATED = {"max_steps": 6, "save_steps": 2, "model": models.Dropping}
BEST = {"evaluation_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True, "greater_is_better": True}


def on_first(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def two_nodes(folder):
    found = {}

    def copy(name, source, change=lambda disks: None):
        """The disks as they were at step 4."""

        def make():
            shutil.copytree(folder / source, folder / name, ignore=shutil.ignore_patterns("checkpoint-6", ".*"))
            change(folder / name)

        on_first(make)
        return folder / name

    def resume(name, change=lambda disks: None, seats="ab", value="auto", source="sharded", **more):
        options = (SHARDED if source == "sharded" else REPLICATED) | more
        disks = copy(name, source, change)
        found[name] = attempt(lambda: found.update({name: run_on(disks, seats, value, **options)})), found.get(name)

    found["shared"] = run(folder / "shared", **SHARDED)
    found["sharded"] = run_on(folder / "sharded", "ab", **SHARDED)
    found["replicated"] = run_on(folder / "replicated", "ab", use_async_save=True, **REPLICATED)

    def remove(name):
        return lambda disks: shutil.rmtree(disks / name)

    def damage(name, harm=lambda path: flip_bit(path, -1)):
        return lambda disks: harm(disks / name)

    resume("same order", save_total_limit=1)
    resume("swapped", seats="ba", use_async_save=True)
    resume("by name", seats="ba", value=lambda disk: disk / "checkpoint-2")
    resume("one lacks the newest", remove("b/checkpoint-4"), save_total_limit=2, save_steps=3)
    resume("scripts disagree", remove("b/checkpoint-4"), value=get_last_checkpoint)
    resume("a flipped bit", damage("a/checkpoint-4/optimizer-00001-of-00002.safetensors"), seats="ba", save_steps=6)
    resume("no manifest", damage("b/checkpoint-4/manifest.json", os.unlink))
    resume("a lost shard", remove("b"))
    resume("named and not whole", remove("b/checkpoint-4"), value=lambda disk: disk / "checkpoint-4")
    resume("named and absent", value=lambda disk: disk / "checkpoint-3")
    resume("ranks disagree", value=lambda disk: disk / f"checkpoint-{2 + 2 * dist.get_rank()}")
    resume("flags disagree", save_on_each_node=bool(dist.get_rank()))
    resume("no flag", save_on_each_node=False)
    # The same path on another machine.
    is_folder = os.path.isdir
    with mock.patch("os.path.isdir", lambda path: is_folder(path) and not (dist.get_rank() and "/a/" in str(path))):
        resume("no flag and no save", seats="aa", save_on_each_node=False, save_strategy="no")
    for lost in "ab":
        resume(f"replica {lost} is lost", remove(lost), source="replicated")
    resume("a damaged replica", damage("b/checkpoint-4/model-00002-of-00002.safetensors"), source="replicated")

    def only_on_b(disks):
        shutil.rmtree(disks)
        shutil.copytree(folder / "shared/checkpoint-4", disks / "b/checkpoint-4")

    resume("from a shared disk", only_on_b)

    def merged(disks):
        shutil.copytree(disks / "b", disks / "a", dirs_exist_ok=True)

    resume("copied into one", merged, seats="aa", save_on_each_node=False)
    resume("one node of two", seats="aa", save_on_each_node=False)

    found["best"] = run_on(folder / "best", "ab", save_total_limit=2, **SHARDED | BEST)
    with disk_of(folder / "stop", "ab") as own:
        drop = at("on_step_end", 3, lambda: dist.get_rank() and (own / "STOP").touch())
        options = SHARDED | BEST | {"save_total_limit": 2, "save_on_each_node": True, "save_minutes": 60}
        found["stop"] = stopped(own, callbacks=[drop], **options), "STOP" in os.listdir(own)
    found["best, swapped"] = run_on(folder / "stop", "ba", "auto", save_total_limit=2, **SHARDED | BEST)

    broken = before("write", lambda: 1 / 0)
    fail = at("on_step_end", 6, lambda: dist.get_rank() and broken.start())
    resume("a failed write", callbacks=[fail], save_total_limit=1)
    broken.stop()

    def mend(disks):
        shutil.copytree(folder / "sharded/b/checkpoint-4", disks / "b/checkpoint-4")

    disks = copy("mended", "one lacks the newest", mend)
    found["mended"] = run_on(disks, "ab", lambda disk: disk / "checkpoint-4", **SHARDED)

    def mixed(disks):
        shutil.rmtree(disks / "b")
        shutil.copytree(folder / "shared", disks / "b")

    disks = copy("unrelated", "replicated", mixed)
    found["unrelated"] = attempt(lambda: run_on(disks, "ab", "auto", **REPLICATED))
    found["unrelated, named"] = attempt(lambda: run_on(disks, "ab", lambda disk: disk / "checkpoint-4", **REPLICATED))
    on_first(lambda: shutil.rmtree(disks / "b/checkpoint-4"))
    run_on(disks, "ab", lambda disk: disk / "checkpoint-4", **REPLICATED)
    found["unrelated, settled"] = run_on(disks, "ab", "auto", **REPLICATED)

    with mock.patch.object(commit, "confirm", side_effect=OSError if dist.get_rank() else commit.confirm):
        resume("unconfirmed", save_total_limit=1)
    found["confirmed later"] = run_on(folder / "unconfirmed", "ab", "auto", **SHARDED)

    run_stock(folder / "stock/a", **SHARDED)
    stocks = {"sampler": "paddle", "model": models.Smooth} | SHARDED
    unbroken = run_stock(folder / "stock on a shared disk", **stocks)
    named, flag = folder / "stock on a shared disk/checkpoint-4", {"save_on_each_node": True}
    resumed = run(folder / f"from stock {dist.get_rank()}", named, **stocks | flag)
    weights = run(folder / f"from weights {dist.get_rank()}", named, ignore_load_lr_and_optim=True, **stocks | flag)
    found["stock, shared"] = unbroken, resumed, weights
    found["stock"] = attempt(lambda: run_on(folder / "stock", "ab", "auto", **SHARDED))
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("nodes")


@pytest.fixture(scope="module")
def found(folder):
    return on_ranks(2, two_nodes, folder)


def test_each_node_commits_what_its_ranks_hold_and_training_is_the_same(found, folder):
    for rank, disk in enumerate("ab"):
        assert_exact(found[rank]["sharded"], found[rank]["shared"], 0)
        assert not found[rank]["sharded"].warnings
        assert sorted(os.listdir(folder / "sharded" / disk / "checkpoint-6")) == sorted(
            [
                f"manifest-0000{rank + 1}-of-00002.json",
                "manifest.json",
                *(f"{section}-0000{rank + 1}-of-00002.safetensors" for section in ("model", "optimizer", "state")),
                # The second node has only its own BatchNorm statistics, and not the common ones.
                *["model.safetensors.index.json"] * (rank == 0),
                "trainer_state.json",
                "training_args.bin",
            ]
        )
        weights = load_file(folder / f"replicated/{disk}/checkpoint-6/model-0000{rank + 1}-of-00002.safetensors")
        assert_same_tensors(weights, found[rank]["replicated"].weights)


@pytest.mark.parametrize(
    ("case", "unbroken", "step"),
    [
        ("same order", "sharded", 4),
        ("swapped", "sharded", 4),
        ("by name", "sharded", 2),
        ("one lacks the newest", "sharded", 2),
        ("scripts disagree", "sharded", 2),
        ("a flipped bit", "sharded", 2),
        ("no manifest", "sharded", 2),
        ("from a shared disk", "sharded", 4),
        ("copied into one", "sharded", 4),
        ("replica a is lost", "replicated", 4),
        ("replica b is lost", "replicated", 4),
        ("a damaged replica", "replicated", 4),
    ],
)
def test_a_resume_takes_the_newest_step_that_is_whole_across_the_nodes(found, case, unbroken, step):
    for rank in found:
        error, resumed = rank[case]
        assert error == "no error"
        assert_exact(resumed, rank[unbroken], step)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("a lost shard", "DamagedCheckpointError: Every checkpoint .* checkpoint-4 lacks what node 2 of 2 saved"),
        ("named and not whole", 'DamagedCheckpointError: checkpoint-4 lacks what node 2 of 2 saved.*"auto"'),
        ("named and absent", "CheckpointNotFoundError: .*does not exist.* holds checkpoint-2 and checkpoint-4"),
        ("ranks disagree", "CheckpointError: The ranks disagree on resume_from_checkpoint"),
        ("flags disagree", "CheckpointError: The ranks disagree on --save_on_each_node"),
        ("no flag", "SaveError: Rank 1 cannot see what rank 0 writes .*--save_on_each_node true"),
        ("no flag and no save", "CheckpointNotFoundError: Rank 1 cannot see .*--save_on_each_node true"),
        ("one node of two", "IncompatibleCheckpointError: .*lacks what node 2 of 2 saved.*copy the files"),
    ],
)
def test_what_cannot_be_resumed_is_refused_on_every_rank_and_left_as_it_is(found, folder, case, message):
    for rank in found:
        assert re.match(message, rank[case][0]), rank[case][0]
    assert listing(folder / case)["a"] == ["checkpoint-2", "checkpoint-4"]
    assert not list((folder / case).rglob("DAMAGED.txt"))


def test_stock_files_resume_if_all_nodes_see_the_same(found):
    for unbroken, resumed, from_weights in (rank["stock, shared"] for rank in found):
        assert (resumed.first_step, from_weights.first_step) == (4, 0)
        assert_same_tensors(resumed.weights, unbroken.weights)
    assert all("rank 1 does not see the same files" in rank["stock"] for rank in found)


def test_damage_is_reported_and_keeps_from_rotation_what_may_be_needed_to_mend_it(found, folder):
    for case, where in [("a flipped bit", "ab"), ("a damaged replica", "b")]:
        assert any("DAMAGED" in line and ".safetensors does not match" in line for line in found[0][case][1].warnings)
        assert sorted((folder / case).rglob("DAMAGED.txt")) == [
            folder / case / disk / "checkpoint-4/DAMAGED.txt" for disk in where
        ]


def on_both(*names):
    return {"a": list(names), "b": list(names)}


def test_each_node_rotates_its_own_folder(found, folder):
    assert listing(folder / "same order") == on_both("checkpoint-6")


def test_a_save_that_is_passed_over_is_kept_and_resumes_once_its_node_is_back(found, folder):
    kept = ["checkpoint-3", "checkpoint-6"]
    assert listing(folder / "one lacks the newest") == {"a": sorted([*kept, "checkpoint-4"]), "b": kept}
    for rank in found:
        assert_exact(rank["mended"], rank["sharded"], 4)


def test_a_node_that_returns_with_another_run_does_not_take_over(found):
    for rank in found:
        assert "two runs that never met" in rank["unrelated"]
        assert "two runs that never met" in rank["unrelated, named"]
        assert rank["unrelated, settled"].first_step == 6


def test_no_node_deletes_anything_while_one_has_not_confirmed(found, folder):
    assert listing(folder / "unconfirmed") == on_both("checkpoint-2", "checkpoint-4", "checkpoint-6")
    assert [rank["confirmed later"].first_step for rank in found] == [6, 6]
    assert not list((folder / "unconfirmed").rglob("UNCONFIRMED"))


def test_a_save_that_fails_on_one_node_costs_no_node_its_last_checkpoint(found, folder):
    assert all(rank["a failed write"][0].startswith("SaveError") for rank in found)
    assert listing(folder / "a failed write") == on_both("checkpoint-2", "checkpoint-4")


def test_a_stop_file_on_any_node_counts_and_the_best_model_is_found_on_another(found):
    for rank in found:
        assert rank["stop"] == (3, False)
        assert_exact(rank["best, swapped"], rank["best"], 3)
        assert rank["best"].weights["last.bias"] != rank["sharded"].weights["last.bias"]


def test_the_offline_tools_check_one_nodes_folder_and_read_the_joined_ones(found, folder, tmp_path):
    alone = folder / "sharded/b/checkpoint-4"
    assert command.ok("verify", alone)["ok"]
    (damaged,) = command.run("verify", folder / "a flipped bit/a/checkpoint-4", "--json").json["checkpoints"]
    assert not damaged["resumable"]
    with pytest.raises(IncompatibleCheckpointError, match="node 1 of 2"):
        open_checkpoint(alone)
    joined, shared = (open_checkpoint(folder / run / "checkpoint-4") for run in ("copied into one/a", "shared"))
    assert_same_tensors(*({name: each.read(name) for name in each.tensors} for each in (joined, shared)))
    assert command.ok("export", joined.path, tmp_path / "export")["files"] == ["model.safetensors"]


def from_a_url(port, folder, url):
    # Every rank looks for the folder that rank 0 downloaded to, so there is no fence here.
    with s3.pointed_at(port):
        return run(folder / str(dist.get_rank()), url, save_on_each_node=True, **SHARDED)


def test_a_checkpoint_in_a_store_resumes_on_disks_that_are_not_shared(found, folder, store, tmp_path):
    store.copy_in(folder / "shared/checkpoint-4")
    for resumed, rank in zip(on_ranks(2, from_a_url, store.port, tmp_path, store.url), found, strict=True):
        assert_exact(resumed, rank["shared"], 4)


# Several ranks to a node, other layouts, and other numbers of nodes.


def train_on(layout, folder, seats, resumes):
    # Small turns and packets, so that a tiny model needs many.
    reading._BATCH_BYTES, node_contents._ROUND_BYTES, node_contents.BLOCK_SIZE = (9000, 9000), 5000, 1000
    with disk_of(folder, seats) as own:
        more = {"save_on_each_node": True, "model": partial(llms.llama, **llms.FUSED, tie_word_embeddings=True)}
        return layouts.train(own, layout, own if resumes else None, **more)


@pytest.mark.long
@pytest.mark.parametrize(
    ("saved", "seats", "moved", "new_seats"),
    [
        ("tensor x stage 1", "aabb", "stage 3", "cba"),
        ("data x pipeline", "abab", "stage 1, fusion and overlap", "ba"),
        ("data x stage 1", "aabb", "tensor", "bb"),
        ("split_param", "abb", "tensor x pipeline", "bcac"),
    ],
)
def test_a_save_moves_to_another_layout_on_other_nodes(tmp_path, saved, seats, moved, new_seats):
    unbroken = on_ranks(len(seats), train_on, LAYOUTS[saved], tmp_path, seats, False)
    index = tmp_path / "b/checkpoint-2/model.safetensors.index.json"
    if "tensor" in saved or "pipeline" in saved:
        assert not index.exists(), "from_pretrained would load a part of the model"
    else:
        assert json.loads(index.read_text())["weight_map"].keys() == set(open_names(index.parent))
    again = on_ranks(len(seats), train_on, LAYOUTS[saved], tmp_path, seats[::-1], True)
    layouts.assert_exact(again, unbroken)
    layouts.assert_moved(on_ranks(len(new_seats), train_on, LAYOUTS[moved], tmp_path, new_seats, True), unbroken)


def open_names(folder):
    return [name for file in folder.glob("model-*.safetensors") for name in load_file(file)]


def all_to_all(received, sent, out_split_sizes, in_split_sizes):
    """What NCCL does, and gloo cannot."""
    parts = ranks.gather(np.split(sent.numpy(), np.cumsum(in_split_sizes)[:-1]))
    mine = [each[dist.get_rank()] for each in parts]
    assert [part.size for part in mine] == out_split_sizes
    assert sent.size > 0 < received.size
    received.copy_(paddle.to_tensor(np.concatenate(mine)), True)


def exchange_both_ways(sizes):
    dist.init_parallel_env()
    dist.stream.alltoall_single = all_to_all
    me = dist.get_rank()
    outgoing = {to: np.full(size, 10 * me + to, np.uint8) for (sender, to), size in sizes.items() if sender == me}
    arrived = [ranks.exchange(outgoing, sizes)]
    with mock.patch.object(dist, "get_backend", return_value="NCCL"):
        arrived.append(ranks.exchange(outgoing, sizes))
    return [{sender: data.tolist() for sender, data in each.items()} for each in arrived]


def test_bytes_reach_their_rank_with_and_without_all_to_all():
    arrived = on_ranks(3, exchange_both_ways, {(0, 1): 2, (2, 1): 1, (1, 2): 3})
    assert arrived == [[each] * 2 for each in ({}, {0: [1, 1], 2: [21]}, {1: [12, 12, 12]})]
