"""Every kind of store keeps the same promises. To test a new kind, add it to `KINDS`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_resume import DamagedCheckpointError
from paddle_resume.core.manifest import Node
from paddle_resume.core.user_input import parse_url
from paddle_resume.distributed.coordinator import Coordinator
from paddle_resume.manager import CheckpointManager, Retention
from paddle_resume.storage import FolderStore, NodeStore, ObjectStore
from tests.kit.files import flip_bit
from tests.kit.stores import fill, save_to, weight

pytestmark = pytest.mark.quick

WEIGHTS = "model-00001-of-00001.safetensors"


class SharedFolder:
    """A kind of store: how to make one, how to save to it, and how to harm a file behind its back."""

    def __init__(self, tmp_path, request):
        self.folder = tmp_path

    def run(self, test):
        test(FolderStore(self.folder))

    def save(self, store, step, sequence):
        save_to(store, step, sequence)

    def flip_bit(self, store, name):
        flip_bit(store.location / name, -1)

    def remove(self, store, name):
        (store.location / name).unlink()


class Threads(Coordinator):
    """Two ranks as threads. Real ranks meet the same store in test_nodes.py."""

    def __init__(self, rank, barrier, board):
        self._rank, self._barrier, self._board = rank, barrier, board

    def rank(self):
        return self._rank

    def world_size(self):
        return 2

    def gather(self, value):
        self._board[self._rank] = value
        self._barrier.wait(60)
        values = list(self._board)
        self._barrier.wait(60)
        return values


class NodeFolders(SharedFolder):
    def run(self, test):
        barrier, board = threading.Barrier(2), [None, None]

        def on_rank(rank):
            store = NodeStore(self.folder / str(rank), Threads(rank, barrier, board))
            try:
                store.find_disk()
                test(store)
            except BaseException:
                barrier.abort()
                raise

        with ThreadPoolExecutor(2) as pool:
            errors = [ran.exception() for ran in [pool.submit(on_rank, rank) for rank in (0, 1)]]
        for error in sorted(filter(None, errors), key=lambda error: isinstance(error, threading.BrokenBarrierError)):
            raise error

    def save(self, store, step, sequence):
        save_to(store, step, sequence, node=Node(f"save {sequence}", store.disk.index, 2, pieces=2))
        assert store.confirm(f"checkpoint-{step}")


class Bucket(SharedFolder):
    def __init__(self, tmp_path, request):
        self.server = request.getfixturevalue("store")

    def run(self, test):
        store = ObjectStore(parse_url(self.server.url, "url"))
        test(store)
        store.close()

    def flip_bit(self, store, name):
        self.server.flip_bit(name)

    def remove(self, store, name):
        self.server.delete(name)


KINDS = [SharedFolder, NodeFolders, Bucket]


@pytest.fixture(params=KINDS, ids=lambda kind: kind.__name__)
def kind(request, tmp_path):
    return request.param(tmp_path, request)


def steps(store):
    return [info.step for info in store.list_checkpoints()]


def value_of(store, info):
    return load_file(store.open(info) / WEIGHTS)["weight"].tolist()


def newest(store):
    manager = CheckpointManager(store)
    return manager.choose(lambda info: manager.verify(info, thorough=True), manager.candidates())


def test_the_last_commit_is_listed_first_and_reads_back(kind):
    def test(store):
        assert (steps(store), store.get("checkpoint-10"), newest(store)) == ([], None, None)
        for sequence, step in enumerate([10, 20, 5], 1):
            kind.save(store, step, sequence)
        found = store.list_checkpoints()
        assert [(info.name, info.is_intact) for info in found] == [(f"checkpoint-{step}", True) for step in (5, 20, 10)]
        assert [value_of(store, info) for info in found] == [[value] * 4 for value in (3, 2, 1)]
        assert (store.get("checkpoint-20"), newest(store)) == (found[1], found[0])
        assert all(map(store.is_whole, found))

    kind.run(test)


def test_a_save_is_invisible_before_its_commit_and_after_its_abort(kind):
    def test(store):
        kind.save(store, 1, 1)
        staging = store.begin("checkpoint-2")
        fill(staging, [[weight(2)]], sequence=2, global_step=2)
        assert steps(store) == [1]
        store.abort(staging)
        assert (steps(store), staging.folder.exists()) == ([1], False)

    kind.run(test)


def test_a_second_save_of_a_step_takes_the_place_of_the_first(kind):
    def test(store):
        kind.save(store, 1, 1)
        assert value_of(store, store.get("checkpoint-1")) == [1] * 4
        kind.save(store, 1, 2)
        assert value_of(store, store.get("checkpoint-1")) == value_of(store, newest(store)) == [2] * 4

    kind.run(test)


def test_a_missing_file_shows_in_the_listing(kind):
    def test(store):
        for step in (1, 2):
            kind.save(store, step, step)
        kind.remove(store, f"checkpoint-2/{WEIGHTS}")
        damaged, intact = store.list_checkpoints()
        assert (isinstance(damaged.fault, DamagedCheckpointError), intact.fault) == (True, None)
        assert newest(store) == intact

    kind.run(test)


def test_a_flipped_bit_is_found_noted_and_spared_by_rotation(kind):
    def test(store):
        for step in (1, 2):
            kind.save(store, step, step)
        kind.flip_bit(store, f"checkpoint-2/{WEIGHTS}")
        assert [info.is_intact for info in store.list_checkpoints()] == [True, True]
        np.testing.assert_array_equal(value_of(store, newest(store)), 1)
        assert [info.damage_noted for info in store.list_checkpoints()] == [True, False]
        kind.save(store, 3, 3)
        CheckpointManager(store).rotate(Retention(1))
        assert steps(store) == [3, 2]

    kind.run(test)


def test_rotation_deletes_just_what_a_dry_run_announces(kind):
    def test(store):
        for step in range(1, 7):
            kind.save(store, step, step)
        manager, retention = CheckpointManager(store), Retention.from_options(2, keep_every=3)
        announced = manager.plan_rotation(store.list_checkpoints(), retention, just_saved=False)
        manager.rotate(retention)
        assert steps(store) == [6, 5, 3]
        assert [info.path for info in store.list_checkpoints()] == list(announced)

    kind.run(test)


def test_a_damaged_checkpoint_opens_and_a_new_save_of_its_step_is_intact(kind):
    def test(store):
        kind.save(store, 1, 1)
        kind.flip_bit(store, f"checkpoint-1/{WEIGHTS}")
        with pytest.raises(DamagedCheckpointError):
            newest(store)
        kind.remove(store, f"checkpoint-1/{WEIGHTS}")
        assert (store.open(store.get("checkpoint-1")) / "manifest.json").is_file()
        kind.save(store, 1, 2)
        assert store.get("checkpoint-1").is_intact

    kind.run(test)
