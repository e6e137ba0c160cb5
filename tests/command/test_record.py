"""`verify --record` keeps rotation and prune from counting on a checkpoint whose bytes have rotted."""

import errno
from pathlib import Path
from unittest import mock

import pytest

from paddle_resume import formats
from paddle_resume.core.manifest import Node
from paddle_resume.core.user_input import parse_url
from paddle_resume.errors import MirrorError
from paddle_resume.manager.manager import CheckpointManager, Retention, Rotation
from paddle_resume.storage import NodeStore, ObjectStore
from paddle_resume.storage.bucket import Bucket
from tests.kit.command import ok, run, save, snapshot
from tests.kit.files import flip_bit
from tests.kit.stores import Job, raising

pytestmark = pytest.mark.quick

NOTE = "DAMAGED.txt"


def flip(checkpoint):
    """Damage the checkpoint, or mend it again."""
    flip_bit(min(checkpoint.glob("model*.safetensors")), -1)


def record(path, *words):
    printed = run("verify", path, "--record", "--json", *words)
    return printed.status, [each["record"] for each in printed.json["checkpoints"]]


def steps_in(out):
    return sorted(int(path.name.partition("-")[2]) for path in out.glob("checkpoint-*"))


def failing(method, pattern):
    real = getattr(Path, method)

    def call(path, *args, **kwargs):
        if path.match(pattern):
            raise OSError(errno.EIO, "Input/output error")
        return real(path, *args, **kwargs)

    return mock.patch.object(Path, method, call)


def test_prune_stops_counting_a_rotted_checkpoint_and_counts_it_again_once_mended(tmp_path):
    paths = [save(tmp_path, step) for step in (1, 2, 3)]
    flip(paths[1])
    before = snapshot(tmp_path)
    assert run("verify", tmp_path).status == 1
    assert snapshot(tmp_path) == before
    assert ok("prune", tmp_path, "--keep", 2)["delete"] == [str(paths[0])]

    assert record(tmp_path) == record(tmp_path) == (1, [None, "noted", None])
    assert "checksum" in (paths[1] / NOTE).read_text()
    assert ok("prune", tmp_path, "--keep", 2)["delete"] == []

    flip(paths[1])
    ok("verify", tmp_path)
    assert (paths[1] / NOTE).exists()
    assert record(paths[1]) == (0, ["cleared"])
    assert ok("prune", tmp_path, "--keep", 2)["delete"] == [str(paths[0])]


@pytest.mark.parametrize(("keep_every", "kept"), [(None, [11, 12, 13]), (2, [2, 4, 6, 8, 10, 11, 12, 13])])
def test_a_job_that_is_running_keeps_another_checkpoint_in_its_place(tmp_path, keep_every, kept):
    job = Job(tmp_path)
    rotation, retention = Rotation(job.store), Retention.from_options(2, keep_every=keep_every)
    with job.store.locked():
        for step in range(1, 14):
            path = job.save(step)
            rotation.rotate(retention, step)
            if step == 12:
                flip(path)
                assert record(path) == (1, ["noted"])
    assert steps_in(tmp_path) == kept


def test_what_a_resume_would_not_mind_is_not_recorded(tmp_path):
    job = Job(tmp_path)
    (job.save(1, files={"vocab.txt": "a"}) / "vocab.txt").write_text("b")
    job.save(2, (float("nan"), 0))
    before = snapshot(tmp_path)
    assert record(tmp_path, "--finite") == (1, [None, None])
    assert snapshot(tmp_path) == before


def test_a_read_error_neither_leaves_a_note_nor_clears_one(tmp_path):
    clean, noted = save(tmp_path, 1), save(tmp_path, 2)
    (noted / NOTE).write_text("earlier")
    before = snapshot(tmp_path)
    with failing("open", "model-*"):
        assert [run("verify", path, "--record").status for path in (clean, noted)] == [2, 2]
    assert snapshot(tmp_path) == before


def test_a_missing_file_needs_no_note(tmp_path):
    path = save(tmp_path, 1)
    next(path.glob("model-*")).unlink()
    assert record(tmp_path) == (1, ["listed"])
    assert not (path / NOTE).exists()


def test_a_note_that_cannot_be_written_or_removed_is_reported(tmp_path):
    flip(path := save(tmp_path, 1))
    with failing("write_text", NOTE):
        assert record(tmp_path) == (1, ["not noted"])
        assert "could NOT be written" in run("verify", tmp_path, "--record").out
    record(tmp_path)
    flip(path)
    with failing("unlink", NOTE):
        assert record(tmp_path) == (2, ["not cleared"])


def test_a_step_that_is_saved_again_meanwhile_does_not_get_the_old_saves_note(tmp_path):
    job = Job(tmp_path)
    flip(job.save(1))
    verify = formats.verify
    with mock.patch.object(
        formats, "verify", lambda *args, **kwargs: (verify(*args, **kwargs), job.save(1, (1, 1)))[0]
    ):
        assert record(tmp_path) == (0, [])
    assert not list(tmp_path.rglob(NOTE))


def test_a_nodes_part_gets_a_note_which_only_a_whole_checkpoint_loses(tmp_path):
    for step, pieces in ((1, 2), (2, 9)):
        flip(path := save(tmp_path, step, node=Node(f"save {step}", 0, 2, pieces)))
        assert NodeStore(tmp_path).confirm(path.name)
    assert record(tmp_path) == (1, ["noted", "noted"])
    assert [info.is_intact for info in NodeStore(tmp_path).own_folder().list_checkpoints()] == [False, False]
    for path in tmp_path.glob("checkpoint-*"):
        flip(path)
    assert record(tmp_path) == (0, ["kept", "cleared"])
    assert list(tmp_path.rglob(NOTE)) == [tmp_path / "checkpoint-2" / NOTE]


def test_a_bucket_gets_the_note_and_a_running_mirror_heeds_it(tmp_path, store):
    paths = [save(tmp_path, step) for step in (1, 2, 3)]
    store.copy_in(*paths[:2])
    mirror = CheckpointManager(ObjectStore(parse_url(store.url, "The mirror")))
    mirror.rotate(Retention(2))
    store.flip_bit(rotted := f"checkpoint-2/{min(paths[1].glob('model*.safetensors')).name}")
    with mock.patch.object(Bucket, "write", raising(MirrorError("Access denied."))):
        assert record(store.url) == (1, ["not noted", None])
    assert record(store.url) == (1, ["noted", None])
    assert store.read(f"checkpoint-2/{NOTE}").decode().startswith(f"{store.url}/{rotted} does not match")

    store.copy_in(paths[2])
    mirror.rotate(Retention(2))
    assert store.folders() == [path.name for path in paths]
    store.flip_bit(rotted)
    assert record(f"{store.url}/checkpoint-2") == (0, ["cleared"])
    mirror.rotate(Retention(2))
    assert store.folders() == [path.name for path in paths[1:]]
