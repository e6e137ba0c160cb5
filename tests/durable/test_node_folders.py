"""Folders of a save on several disks, without ranks."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paddle_resume import DamagedCheckpointError, get_last_checkpoint
from paddle_resume.core import names
from paddle_resume.core.manifest import Node
from paddle_resume.core.stretches import Stretch, merged, window
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.storage import FolderStore, NodeStore
from paddle_resume.storage.inventory import Inventory, Part
from tests.kit.command import ok, run, save

pytestmark = pytest.mark.quick


def part(disk, step, index=0, *, name=None, confirmed=True, pieces=9, **fields):
    path = save(disk, step, node=Node(name or f"save {step}", index, 2, pieces), **fields)
    if confirmed:
        assert NodeStore(disk).confirm(path.name)
    return path


def seen(*disks):
    return Inventory(Part.of(info) for disk in disks for info in FolderStore(disk).list_checkpoints())


@pytest.mark.parametrize(
    ("first", "second", "committed"),
    [(False, None, False), (False, False, True), (True, None, True), (True, False, True)],
)
def test_a_save_counts_if_all_nodes_committed_it_or_one_knows_that_they_did(tmp_path, first, second, committed):
    for index, confirmed in enumerate((first, second)):
        if confirmed is not None:
            part(tmp_path / str(index), 1, index, confirmed=confirmed)
    everywhere = seen(tmp_path / "0", tmp_path / "1")
    (entry,) = everywhere.list_saves()
    assert everywhere.is_committed(entry) == committed


def test_an_unconfirmed_folder_that_needs_no_other_counts(tmp_path):
    part(tmp_path, 1, confirmed=False, pieces=2)
    everywhere = seen(tmp_path)
    assert [everywhere.is_committed(entry) for entry in everywhere.list_saves()] == [True]


def test_the_nodes_folders_count_the_same_when_copied_into_one(tmp_path):
    for index in (0, 1):
        shutil.copytree(
            part(tmp_path / str(index), 1, index, confirmed=False).parent, tmp_path / "all", dirs_exist_ok=True
        )
    everywhere = seen(tmp_path / "all")
    assert [everywhere.is_committed(entry) for entry in everywhere.list_saves()] == [True]


def test_what_a_save_replaces_stays_until_it_is_confirmed_and_comes_back_if_it_never_is(tmp_path):
    (part(tmp_path, 1, name="old") / "mine.txt").touch()
    before = sorted(os.listdir(tmp_path / "checkpoint-1"))
    path = part(tmp_path, 1, 1, name="new", confirmed=False, sequence=2)
    assert [info.identity for info in NodeStore(tmp_path).list_checkpoints()] == ["old"]
    assert [info.identity for info in seen(tmp_path).list_saves()] == ["new"]
    FolderStore(tmp_path).tidy()
    NodeStore(tmp_path).recover()
    assert (os.listdir(tmp_path), sorted(os.listdir(path))) == (["checkpoint-1"], before)

    part(tmp_path, 1, 1, name="new", sequence=2)
    assert os.listdir(tmp_path) == ["checkpoint-1"]
    assert set(os.listdir(path)) ^ set(before) == {names.node_manifest_name(index, 2) for index in (0, 1)}


def test_a_damaged_manifest_of_another_node_counts_in_a_merged_folder(tmp_path):
    first = part(tmp_path, 1)
    (part(tmp_path, 2) / names.node_manifest_name(1, 2)).write_text("{")
    assert get_last_checkpoint(tmp_path) == str(first)


def test_prune_counts_only_on_a_folder_that_needs_no_other(tmp_path):
    paths = [part(tmp_path, step, pieces=2 if step == 2 else 9) for step in (1, 2, 3)]
    assert ok("prune", tmp_path, "--keep", 1, "--yes")["delete"] == [str(paths[0])]
    assert ok("inspect", paths[2])["global_step"] == 3
    refused = run("export", paths[2], tmp_path / "export")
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
