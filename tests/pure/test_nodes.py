"""Folders of a save on several disks, without ranks."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume import DamagedCheckpointError
from paddle_resume.store import catalog, commit, names, retention, sweeper
from paddle_resume.store.checkpoint import Checkpoint
from paddle_resume.store.manifest import Node
from paddle_resume.store.retention import Retention
from paddle_resume.store.sightings import Sightings, sighted
from paddle_resume.store.stretches import Stretch, merged, window
from tests.kit.command import ok, run, save


def part(disk, step, index=0, *, name=None, confirmed=True, **fields):
    path = save(disk, step, node=Node(name or f"save {step}", index, 2, 9), **fields)
    if confirmed:
        commit.confirm(path)
    return path


def seen(*disks):
    return Sightings(entry for disk in disks for entry in sighted(catalog.candidates(disk)))


@pytest.mark.parametrize(
    ("first", "second", "committed"),
    [(False, None, False), (False, False, True), (True, None, True), (True, False, True)],
)
def test_a_save_counts_if_all_nodes_committed_it_or_one_knows_that_they_did(tmp_path, first, second, committed):
    for index, confirmed in enumerate((first, second)):
        if confirmed is not None:
            part(tmp_path / str(index), 1, index, confirmed=confirmed)
    everywhere = seen(tmp_path / "0", tmp_path / "1")
    (entry,) = everywhere.newest_first()
    assert (everywhere.is_committed(entry), everywhere.is_doubtful(entry)) == (committed, second is None)


def test_the_nodes_folders_count_the_same_when_copied_into_one(tmp_path):
    for index in (0, 1):
        shutil.copytree(
            part(tmp_path / str(index), 1, index, confirmed=False).parent, tmp_path / "all", dirs_exist_ok=True
        )
    everywhere = seen(tmp_path / "all")
    assert [everywhere.is_committed(entry) for entry in everywhere.newest_first()] == [True]


def test_what_a_save_replaces_stays_until_it_is_confirmed_and_comes_back_if_it_never_is(tmp_path):
    (part(tmp_path, 1, name="old") / "mine.txt").touch()
    before = sorted(os.listdir(tmp_path / "checkpoint-1"))
    path = part(tmp_path, 1, 1, name="new", confirmed=False, sequence=2)
    assert [entry.identity for entry in seen(tmp_path).newest_first()] == ["new", "old"]
    commit.take_back(path)
    assert (os.listdir(tmp_path), sorted(os.listdir(path))) == (["checkpoint-1"], before)

    part(tmp_path, 1, 1, name="new", sequence=2)
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    assert set(os.listdir(path)) ^ set(before) == {names.node_manifest_name(index, 2) for index in (0, 1)}


def test_a_save_that_another_node_lacks_takes_no_place_within_the_limit(tmp_path):
    def left_after(step):
        part(tmp_path, step)
        retention.rotate(tmp_path, Retention(2), doubtful={"save 2"})
        sweeper.wait()
        return sorted(catalog.numbered_folders(tmp_path).values())

    assert [left_after(step) for step in (1, 2, 3, 4)] == [[1], [1, 2], [1, 2, 3], [3, 4]]


def test_prune_does_not_count_on_a_save_that_may_be_on_this_node_alone(tmp_path):
    paths = [part(tmp_path, step, confirmed=step < 3) for step in (1, 2, 3)]
    assert ok("prune", tmp_path, "--keep", 1, "--yes")["delete"] == [str(paths[0])]
    assert ok("inspect", paths[1])["global_step"] == 2
    refused = run("export", paths[1], tmp_path / "export")
    assert (refused.status, "lacks what node 2 of 2 saved" in refused.err) == (2, True)


@pytest.mark.parametrize("node", [Node("s", 2, 2, 2), Node("s", 0, 2**40, 2), Node("s", 0, 1, 9)], ids=str)
def test_a_manifest_whose_node_makes_no_sense_is_damage(tmp_path, node):
    with pytest.raises(DamagedCheckpointError):
        Checkpoint(save(tmp_path, 1, node=node))


stretches = st.lists(st.builds(lambda file, at, size: Stretch(file, at, at + size), *[st.integers(1, 12)] * 3))


def bytes_of(some):
    return [(file, at) for file, start, stop in some for at in range(start, stop)]


@given(stretches, st.integers(1, 20))
def test_each_wanted_byte_is_sent_once_whatever_the_size_of_a_packet(wanted, step):
    joined = merged(wanted)
    packets = [window(joined, start, start + step) for start in range(0, len(bytes_of(joined)) + step, step)]
    assert [byte for packet in packets for byte in bytes_of(packet)] == sorted(set(bytes_of(wanted)))
    assert all(len(bytes_of(packet)) <= step for packet in packets)
    for each in wanted:
        assert sum(set(bytes_of([each])) <= set(bytes_of([other])) for other in joined) == 1
