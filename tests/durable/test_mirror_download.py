"""Resuming from a store and looking into it."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from paddle_resume import (
    CheckpointNotFoundError,
    DamagedCheckpointError,
    IncompatibleCheckpointError,
    MirrorError,
    get_last_checkpoint,
)
from paddle_resume.core import manifest
from paddle_resume.core.user_input import parse_url
from paddle_resume.manager.downloads import catch_up
from paddle_resume.storage import FolderStore, ObjectStore
from tests.kit import command, s3
from tests.kit.files import flip_bit
from tests.kit.manifests import signed
from tests.kit.s3 import files
from tests.kit.stores import save

pytestmark = pytest.mark.quick

WEIGHTS = "model-00001-of-00001.safetensors"


@pytest.fixture
def old(tmp_path, store):
    """The disk of the last machine, with two checkpoints that the store has too."""
    store.copy_in(*(save(tmp_path / "old", step, step) for step in (1, 2)))
    store.requests.clear()
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    (tmp_path / "new").mkdir()
    return tmp_path / "new"


def resumed(url, run, patience=0):
    """The weight that "auto" then finds, which is the sequence number of its save."""
    catch_up(FolderStore(run), ObjectStore(parse_url(url, "url"), patience=patience))
    path = get_last_checkpoint(run, verify=True)
    return path and load_file(f"{path}/{WEIGHTS}")["weight"][0]


def rewrite(store, folder, **changes):
    name = f"{folder}/manifest.json"
    store.write(name, signed(json.loads(store.read(name)) | changes))


def test_an_empty_disk_gets_the_newest_whole_checkpoint(store, old, new):
    store.copy_in(save(old, 3, 3))
    store.delete("checkpoint-3/manifest.json")
    store.write(".unfinished-checkpoint-3", b"")
    assert resumed(f"{store.url}-other", new) is None
    assert resumed(store.url, new) == 2
    assert (os.listdir(new), files(new / "checkpoint-2")) == (["checkpoint-2"], files(old / "checkpoint-2"))


@pytest.mark.parametrize(("step", "sequence", "expected"), [(1, 1, 2), (2, 1, 2), (2, 2, 2), (1, 3, 3)])
def test_the_newer_of_disk_and_store_wins(store, old, new, step, sequence, expected):
    save(new, step, sequence)
    assert resumed(store.url, new) == expected
    assert (("GET", f"checkpoint-2/{WEIGHTS}") in store.requests) == (sequence < 2)


def test_a_save_after_a_renumbered_upload_is_still_the_newer(store, old):
    rewrite(store, "checkpoint-2", sequence=50)
    save(old, 3, 3)
    assert resumed(store.url, old) == 3


def test_the_store_mends_a_damaged_checkpoint_on_the_disk(store, old):
    flip_bit(old / "checkpoint-2" / WEIGHTS, -1)
    assert resumed(store.url, old) == 2
    assert len(list(old.glob("damaged-checkpoint-2-*"))) == 1


@pytest.mark.parametrize("name", [WEIGHTS, "manifest.json"])
@pytest.mark.parametrize("harm", ["flip_bit", "delete"])
def test_a_damaged_copy_is_passed_over_and_all_damaged_stops(store, old, new, log, harm, name):
    getattr(store, harm)(f"checkpoint-2/{name}")
    assert resumed(store.url, new) == 1
    assert any("DAMAGED" in line and f"{store.url}/checkpoint-2/{name}" in line for line in log)
    assert ("checkpoint-2/DAMAGED.txt" in store.names()) == ((harm, name) == ("flip_bit", WEIGHTS))
    shutil.rmtree(new / "checkpoint-1")
    getattr(store, harm)(f"checkpoint-1/{name}")
    with pytest.raises(DamagedCheckpointError, match=f"Every checkpoint in {store.url} is damaged"):
        resumed(store.url, new)
    assert os.listdir(new) == []


@pytest.mark.parametrize("part", ["", WEIGHTS, "manifest.json"])
def test_an_archived_checkpoint_is_passed_over_by_name_and_is_not_damaged(store, old, new, log, part):
    store.archive(f"checkpoint-2/{part}")
    before = store.names()
    assert resumed(store.url, new) == 1
    assert any(line.startswith("WARNING") and "archived checkpoint-2 in" in line for line in log)
    assert not any("DAMAGED" in line for line in log)
    assert command.run("verify", store.url).status == 0
    named = command.run("verify", f"{store.url}/checkpoint-2")
    assert (named.status, "archived checkpoint-2 in" in named.err) == (2, True)
    assert store.names() == before
    store.restore()
    assert resumed(store.url, new) == 2


def test_a_run_that_is_all_archived_does_not_start_fresh(store, old, new):
    store.archive("checkpoint-")
    with pytest.raises(MirrorError, match=r"archived checkpoint-2 and checkpoint-1 .* does not start"):
        resumed(store.url, new)
    assert resumed(store.url, old) == 2
    assert "archived checkpoint-2" in command.run("list", store.url).err


def rotate_at(store, wanted, *folders):
    """Deletes the folders as a live job does, just before the object `wanted` is served."""

    def hook(method, key, environ):
        if key == wanted:
            for name in store.names():
                if name.startswith(folders):
                    store.delete(name)

    store.hook = hook


@pytest.mark.parametrize("read", [lambda bucket, info, _: bucket.open(info), ObjectStore.copy_to])
def test_a_checkpoint_that_is_rotated_during_its_download_is_gone_and_not_damaged(store, old, new, read):
    bucket = ObjectStore(parse_url(store.url, "url"))
    rotate_at(store, f"checkpoint-2/{WEIGHTS}", "checkpoint-1", "checkpoint-2")
    found = bucket.list_checkpoints()
    assert len(found) == 2
    for info in found:
        with pytest.raises(CheckpointNotFoundError, match=f"{info.name} was deleted"):
            read(bucket, info, FolderStore(new))
    bucket.close()
    assert os.listdir(new) == []


def test_a_file_that_vanishes_from_a_listed_checkpoint_is_damage(store, old):
    rotate_at(store, name := f"checkpoint-2/{WEIGHTS}", name)
    assert command.run("verify", store.url).status == 1


def test_a_checkpoint_that_is_rotated_during_a_listing_is_left_out(store, old):
    rotate_at(store, "checkpoint-1/manifest.json", "checkpoint-1")
    assert [row["name"] for row in command.ok("list", store.url, "--verify")["checkpoints"]] == ["checkpoint-2"]


def test_a_forked_worker_can_use_fsspec_after_the_mirror_has(store, old):
    script = """
import os, signal, sys, fsspec
from paddle_resume import cli
assert cli.main(["list", sys.argv[1]]) == 0
if os.fork() == 0:
    signal.alarm(60)
    client = fsspec.filesystem("s3", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    os._exit(0 if client.cat_file(f"{sys.argv[1]}/sample") == b"data" else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    store.write("sample", b"data")
    words = [sys.executable, "-c", script, store.url]
    done = subprocess.run(words, cwd=command.PROJECT, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 0, done.stderr


def test_a_newer_format_is_not_passed_over(store, old, new):
    rewrite(store, "checkpoint-2", format_version=manifest.FORMAT_VERSION + 1)
    with pytest.raises(IncompatibleCheckpointError, match="Upgrade"):
        resumed(store.url, new)


def test_no_name_leads_out_of_the_folder(tmp_path, store, old, new):
    for name in ("../../escaped", f"/{tmp_path}/escaped", f"{WEIGHTS}/below", "manifest.json.pending"):
        store.write(f"checkpoint-1/{name}", b"x")
    assert "checkpoint-1/../../escaped" in store.names()
    rewrite(store, "checkpoint-2", side_files={"../../escaped": {"size": 0, "xxh3": ""}})
    assert resumed(store.url, new) == 1
    assert (sorted(os.listdir(tmp_path)), os.listdir(new)) == (["new", "old"], ["checkpoint-1"])
    assert files(new / "checkpoint-1") == files(old / "checkpoint-1")


def test_an_unreachable_store_stops_only_a_run_with_an_empty_disk(store, old, new, log):
    with pytest.raises(MirrorError, match="bucket does not exist"):
        resumed("s3://misspelt/run", new)

    def refuse(method, key, environ):
        if key.endswith(WEIGHTS):
            raise s3.Refusal(500, "InternalError", "not now")

    store.hook = refuse
    with pytest.raises(MirrorError, match="not now"):
        resumed(store.url, new)
    store.go_away()
    with pytest.raises(MirrorError, match="does not start"):
        resumed(store.url, new)
    assert os.listdir(new) == []
    assert resumed(store.url, old) == 2
    assert "may hold a newer checkpoint" in log[-1]


def test_a_request_that_fails_once_is_repeated(store, old, new):
    def refuse(method, key, environ):
        if store.requests.count((method, key)) == 1:
            raise s3.Refusal(500, "InternalError", "not now")

    store.hook = refuse
    assert resumed(store.url, new, patience=120) == 2


def test_commands_say_of_a_url_what_they_say_of_the_folder(tmp_path, store):
    run = tmp_path / "run"
    store.copy_in(*(command.save(run, step, files={"trainer_state.json": {"max_steps": 9}}) for step in (1, 2)))

    def compare(*words):
        local, remote = (
            command.run(*(word.format(place) for word in words), "--json") for place in (run, f" S3{store.url[2:]}/")
        )
        ageless = [
            [line for line in text.splitlines() if "age_seconds" not in line]
            for text in (local.out.replace(str(run), store.url), remote.out)
        ]
        assert (local.status, ageless[0]) == (remote.status, ageless[1])
        return remote

    store.requests.clear()
    assert compare("list", "{}").json["auto"] == f"{store.url}/checkpoint-2"
    assert compare("inspect", "{}/checkpoint-1", "--tensors").json["max_steps"] == 9
    assert not [key for _, key in store.requests if key.endswith(".safetensors")]
    assert compare("diff", "{}/checkpoint-1", "{}").status == 1
    command.ok("export", store.url, tmp_path / "export")
    (weights,) = (tmp_path / "export").glob("*.safetensors")
    np.testing.assert_array_equal(load_file(weights)["weight"], np.full(4, 2, np.float32))

    flip_bit(run / (name := "checkpoint-2/model-00001-of-00002.safetensors"), -1)
    store.flip_bit(name)
    store.requests.clear()
    assert compare("verify", "{}").status == 1
    assert command.run("latest", store.url).out == f"{store.url}/checkpoint-1\n"
    assert command.ok("export", store.url, tmp_path / "older")["global_step"] == 1
    assert compare("prune", "{}", "--keep", "1").json["delete"] == []
    assert {method for method, _ in store.requests} == {"GET"}
    missing = command.run("inspect", f"{store.url}/checkpoint-7")
    assert (missing.status, "holds checkpoint-2 and checkpoint-1" in missing.err) == (2, True)
    assert {method for method, _ in store.requests} == {"GET"}


def test_prune_deletes_in_the_store_and_trusts_only_a_checkpoint_that_it_has_read(tmp_path, store):
    store.copy_in(*(command.save(tmp_path, step) for step in range(1, 6)))
    store.flip_bit("checkpoint-5/model-00001-of-00002.safetensors")
    before = store.names()
    assert len(command.ok("prune", store.url, "--keep", 2)["delete"]) == 2
    assert command.run("prune", f"{store.url}/checkpoint-1", "--keep", 1, "--yes").status == 2
    assert store.names() == before
    store.requests.clear()
    assert command.ok("prune", store.url, "--keep", 2, "--yes")["delete"][0] == f"{store.url}/checkpoint-2"
    assert store.folders() == ["checkpoint-3", "checkpoint-4", "checkpoint-5"]
    read = {key.split("/")[-2] for method, key in store.requests if method == "GET" and key.endswith(".safetensors")}
    assert read == {"checkpoint-4", "checkpoint-5"}


def test_only_a_url_needs_fsspec_and_a_missing_s3fs_is_named(store, old):
    script = """
import sys
from paddle_resume import cli
assert cli.main(["list", sys.argv[1]]) == 0 and "fsspec" not in sys.modules
sys.modules["s3fs"] = None
sys.exit(cli.main(["list", sys.argv[2]]))
"""
    words = [sys.executable, "-c", script, old, store.url]
    done = subprocess.run(words, cwd=command.PROJECT, capture_output=True, text=True, timeout=120, check=False)
    assert (done.returncode, 'pip install ".[s3]" in a clone' in done.stderr) == (2, True), done.stderr


def test_the_best_checkpoint_is_fetched_although_the_newest_is_on_the_disk(tmp_path, store):
    best = {"best": {"name": "checkpoint-1", "metric": 0.5}}
    first, second = (command.save(tmp_path, step, metadata=best) for step in (1, 2))
    store.copy_in(first, second)
    shutil.rmtree(first)
    catch_up(FolderStore(tmp_path), ObjectStore(parse_url(store.url, "url")))
    assert files(first) == store.files("checkpoint-1")
    assert get_last_checkpoint(tmp_path) == str(second)
