"""Uploads, against a real S3 server."""

import errno
import io
import json
import logging
import os
import random
import shutil
import subprocess
import sys
import threading
import traceback
from urllib.parse import parse_qs

import pytest

from paddle_resume import MirrorError
from paddle_resume.core.manifest import Metric
from paddle_resume.core.user_input import parse_url
from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.manager import CheckpointManager, Retention
from paddle_resume.storage import FolderStore, ObjectStore, bucket
from paddle_resume.storage.base import Staging
from paddle_resume.storage.upload import Share
from paddle_resume.storage.uploader import Uploader
from tests.kit import command, s3
from tests.kit.files import flip_bit
from tests.kit.s3 import files
from tests.kit.stores import save

pytestmark = pytest.mark.quick

ALL = Retention()
WEIGHTS = "model-00001-of-00001.safetensors"


def open_bucket(store, **options):
    return ObjectStore(parse_url(store.url, "url"), **options)


def delete(path):
    folder = FolderStore(path.parent)
    folder.delete(folder.get(path.name))


@pytest.fixture
def uploader(store):
    manager = CheckpointManager(open_bucket(store))
    made = Uploader(manager.store, lambda: manager.rotate(made.retention))
    made.retention = ALL
    yield made
    made.give_up()


def mirror(uploader, path, retention=ALL):
    uploader.retention = retention
    uploader.offer(path)
    assert uploader.wait(120)
    assert uploader.give_up() is None


def test_a_checkpoint_arrives_byte_for_byte_with_its_manifest_last(tmp_path, store, uploader):
    path = command.save(tmp_path, 1, files={"tokenizer/a b[1]*.json": "{}", "empty": ""})
    (path / "added by a script").write_text("later")
    mirror(uploader, path)
    assert [key for method, key in store.requests if method == "PUT"][-1] == "checkpoint-1/manifest.json"
    assert (store.folders(), store.files("checkpoint-1")) == (["checkpoint-1"], files(path))
    assert os.listdir(tmp_path) == ["checkpoint-1"]

    store.requests.clear()
    mirror(uploader, path)
    assert {method for method, _ in store.requests} == {"GET"}
    mirror(uploader, save(tmp_path, 2, 2), Retention(1))
    assert store.folders() == ["checkpoint-2"]
    assert next(key for method, key in store.requests if method == "DELETE" and "/" in key).endswith("manifest.json")


def test_retention_rules_apply_in_the_store_and_spare_what_is_not_ours(tmp_path, store, uploader):
    others = ["checkpoint-0/model_state.pdparams", "notes.txt"]
    for name in others:
        store.write(name, b"theirs")
    losses = {1: 0.1, 2: 0.5, 3: 0.4, 5: 0.7}
    *earlier, last = (command.save(tmp_path, step, metric=Metric("loss", loss)) for step, loss in losses.items())
    store.copy_in(*earlier)
    mirror(uploader, last, Retention.from_options(1, keep_every=3, keep_best=1))
    assert store.folders() == ["checkpoint-0", "checkpoint-1", "checkpoint-3", "checkpoint-5", "notes.txt"]


def test_a_run_that_went_back_is_the_newest_and_deletes_nothing_ahead_of_it(tmp_path, store, uploader, log):
    store.copy_in(save(tmp_path / "old", 90, 9))
    for step in (1, 2):
        mirror(uploader, save(tmp_path / "new", step, step), Retention(1))
    assert store.folders() == ["checkpoint-2", "checkpoint-90"]
    assert json.loads(store.read("checkpoint-2/manifest.json"))["sequence"] == uploader.store.highest_sequence == 11
    assert sum("has not got as far as" in line for line in log) == 1


@pytest.mark.parametrize("slow", ["GET", "PUT"])
def test_a_slow_store_finishes_a_rotated_checkpoint_and_skips_to_the_newest(tmp_path, store, uploader, log, slow):
    arrived, released = store.hold(lambda method, key: method == slow)
    first = files(save(tmp_path, 1, 1))
    uploader.offer(tmp_path / "checkpoint-1")
    assert arrived.wait(120)
    for step in (2, 3):
        uploader.offer(save(tmp_path, step, step, limit=1))
    FolderStore(tmp_path).tidy()
    assert not (tmp_path / "checkpoint-1").exists()
    assert not uploader.wait(0)
    released.set()
    assert uploader.wait(120)
    assert store.folders() == ["checkpoint-1", "checkpoint-3"]
    assert store.files("checkpoint-1") == first
    assert any(line.startswith("WARNING") and "skips checkpoint-2" in line for line in log)


def test_a_second_attempt_still_has_a_rotated_checkpoint(tmp_path, store, uploader):
    path = save(tmp_path, 1, 1)
    saved = files(path)

    def fail_once(method, key, environ):
        if key.endswith(WEIGHTS) and path.exists():
            delete(path)
            raise s3.Refusal(403, "AccessDenied", "Not now")

    store.hook = fail_once
    mirror(uploader, path)
    assert (store.files("checkpoint-1"), os.listdir(tmp_path)) == (saved, [])


def test_a_request_that_was_given_up_cannot_overwrite_a_later_upload(tmp_path, store, uploader):
    arrived, released = store.hold(lambda method, key: key.endswith(WEIGHTS) and not arrived.is_set())
    uploader.offer(save(tmp_path, 1, 1))
    assert arrived.wait(120)
    assert uploader.give_up()
    later = Uploader(open_bucket(store), print)
    later.offer(path := save(tmp_path, 1, 2))
    later.wait(1)  # the time in which it would get ahead
    released.set()
    s3.wait_for_uploads()
    assert (store.folders(), store.files("checkpoint-1")) == (["checkpoint-1"], files(path))


def test_an_exit_in_mid_upload_leaves_no_links(tmp_path, store):
    arrived, released = store.hold(lambda method, key: True)
    script = (
        "import sys, pathlib; from paddle_resume.core.user_input import parse_url;"
        "from paddle_resume.storage import ObjectStore, uploader;"
        "made = uploader.Uploader(ObjectStore(parse_url(sys.argv[1], 'url')), print);"
        "made.offer(pathlib.Path(sys.argv[2])); sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script, store.url, save(tmp_path, 1, 1)], stdin=subprocess.PIPE):
        assert arrived.wait(120)
        assert len(os.listdir(tmp_path)) == 2
    released.set()
    assert os.listdir(tmp_path) == ["checkpoint-1"]


@pytest.mark.parametrize("index", [0, 1])
def test_a_node_whose_folder_was_replaced_since_the_deal_sends_nothing(tmp_path, store, uploader, index):
    share = Share("token", index, identity=FolderStore(tmp_path).get(save(tmp_path, 1, 1).name).identity)
    store.write(".unfinished-checkpoint-1", b"token")
    uploader.offer(save(tmp_path, 1, 2), share)
    assert uploader.wait(120)
    assert "was replaced" in str(uploader.give_up())
    assert store.names() == [".unfinished-checkpoint-1"]


def test_a_later_node_does_not_wait_for_an_upload_that_the_store_has_already(tmp_path, store, uploader):
    store.copy_in(path := save(tmp_path, 1, 1))
    uploader.offer(path, Share("token", index=1, count=2))
    assert uploader.wait(20)
    assert uploader.give_up() is None


@pytest.mark.parametrize("change", ["replaced", "rotated", "damaged"])
def test_without_hard_links_a_checkpoint_that_changes_gets_no_manifest(tmp_path, store, uploader, monkeypatch, change):
    def refuse(*paths):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", refuse)
    arrived, released = store.hold(lambda method, key: key.startswith("checkpoint-1/state"))
    uploader.offer(path := save(tmp_path, 1, 1))
    assert arrived.wait(120)
    if change == "replaced":
        shutil.rmtree(path)
        save(tmp_path, 1, 2)
    elif change == "rotated":
        delete(path)
    else:
        flip_bit(path / WEIGHTS, -1)
    released.set()
    assert uploader.wait(120)
    assert "did not reach" in str(uploader.give_up())
    assert "checkpoint-1/manifest.json" not in store.names()
    mirror(uploader, save(tmp_path, 2, 3))
    assert store.folders() == ["checkpoint-2"]


def test_the_store_holds_one_whole_version_all_through_a_replacement(tmp_path, store, uploader):
    mirror(uploader, save(tmp_path, 1, 1))
    versions, seen = [files(tmp_path / "checkpoint-1"), files(save(tmp_path, 1, 2))], []

    def look(method, key, environ):
        if method in ("PUT", "DELETE"):
            folders = [name.partition("/")[0] for name in store.names() if name.endswith("/manifest.json")]
            seen.append([store.files(folder) for folder in folders])

    store.hook = look
    mirror(uploader, tmp_path / "checkpoint-1", Retention(1))
    assert len(seen) > 8
    assert all(whole and all(each in versions for each in whole) for whole in seen)
    assert [store.files(folder) for folder in store.folders()] == versions[1:]


def warned(log, text):
    """An event for when the log has had `text`."""
    event, handler = threading.Event(), logging.getLogger("PaddleNLP").handlers[-1]
    handler.addFilter(lambda record: text not in record.getMessage() or not event.set())
    return event


@pytest.mark.parametrize("newer", [False, True])
def test_a_store_that_goes_away_in_mid_upload_gets_the_newest_when_it_is_back(tmp_path, store, uploader, log, newer):
    store.hook = lambda method, key, environ: key == f"checkpoint-1/{WEIGHTS}" and store.go_away()
    failed, numbers = warned(log, "is tried again"), random.getstate()
    uploader.offer(newest := save(tmp_path, 1, 1))
    assert failed.wait(120)
    if newer:
        failed.clear()
        uploader.offer(newest := save(tmp_path, 2, 2))
        assert failed.wait(120)
    assert not uploader.wait(0)
    assert random.getstate() == numbers
    store.hook = lambda *request: None
    store.come_back()
    assert uploader.wait(120)
    assert uploader.give_up() is None
    assert store.requests.count(("PUT", "checkpoint-1/state-00001-of-00001.safetensors")) == 1
    assert (store.folders(), store.files(newest.name)) == ([newest.name], files(newest))


@pytest.fixture
def chunk_keeper(tmp_path_factory):
    """A store behind TLS that does not know aws-chunked, and so keeps the framing as a part of the object."""

    def forget_headers(method, key, environ):
        if "aws-chunked" in environ.get("HTTP_CONTENT_ENCODING", ""):
            served.chunked.append(key)
            for name in ("CONTENT_SHA256", "TRAILER", "DECODED_CONTENT_LENGTH", "SDK_CHECKSUM_ALGORITHM"):
                del environ[f"HTTP_X_AMZ_{name}"]
            del environ["HTTP_CONTENT_ENCODING"]

    with s3.serving(s3.make_certificate(tmp_path_factory.mktemp("tls"))) as served:
        served.hook, served.chunked = forget_headers, []
        yield served


def commit(store, path):
    content = Checkpoint(path).manifest
    return open_bucket(store).commit(Staging(path, path.name), content)


def test_over_tls_another_store_than_amazons_gets_plain_bodies(tmp_path, chunk_keeper):
    commit(chunk_keeper, path := save(tmp_path, 1, 1))
    assert (chunk_keeper.chunked, chunk_keeper.files("checkpoint-1")) == ([], files(path))


@pytest.mark.parametrize("reason", ["asked for", "Amazon"])
def test_framing_that_the_store_keeps_gets_no_manifest(tmp_path, chunk_keeper, monkeypatch, reason):
    if reason == "Amazon":
        monkeypatch.setattr(bucket, "_AMAZON", ("127.0.0.1",))
    else:
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_supported")
    with pytest.raises(MirrorError, match=f"does not hold .*{WEIGHTS}.* as it was sent"):
        commit(chunk_keeper, save(tmp_path, 1, 1))
    assert "checkpoint-1/manifest.json" not in chunk_keeper.names()


@pytest.mark.parametrize("name", [WEIGHTS, "added", "manifest.json"])
def test_a_copy_that_the_store_damages_is_not_called_mirrored_and_rotates_nothing(tmp_path, store, uploader, log, name):
    def damage(method, key, environ):
        if (method, key) == ("PUT", f"checkpoint-2/{name}"):
            data = environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            environ["wsgi.input"] = io.BytesIO(data[:-1] + bytes([data[-1] ^ 1]))

    store.copy_in(save(tmp_path, 1, 1))
    ((path := save(tmp_path, 2, 2)) / "added").write_text("by a script")
    store.hook, uploader.retention, failed = damage, Retention(1), warned(log, "as it was sent")
    uploader.offer(path)
    while not failed.wait(0.02):
        assert not uploader.wait(0)
    assert "as it was sent" in str(uploader.give_up())
    s3.wait_for_uploads()
    assert [each for each in store.names() if each.endswith("manifest.json")] == ["checkpoint-1/manifest.json"]
    assert not any("Mirrored" in line for line in log)
    store.hook = lambda *request: None
    mirror(uploader, path, Retention(1))
    assert (store.folders(), store.files("checkpoint-2")) == (["checkpoint-2"], files(path))


@pytest.mark.parametrize("is_md5", [True, False])
def test_an_upload_is_read_back_only_if_its_tag_is_no_md5(tmp_path, store, is_md5):
    name = f"checkpoint-1/{WEIGHTS}"
    store.hook = lambda *request: is_md5 or (name in store.names() and store.set_tag(name, "encrypted"))
    commit(store, path := save(tmp_path, 1, 1))
    assert store.files("checkpoint-1") == files(path)
    assert (store.requests.count(("PUT", name)), ("GET", name) in store.requests) == (1, not is_md5)


def test_one_failure_in_a_multipart_upload_repeats_only_that_request(tmp_path, store, monkeypatch):
    monkeypatch.setattr(bucket, "_PART_BYTES", 5 << 20)
    ((path := save(tmp_path, 1, 1)) / "large").write_bytes(random.Random(0).randbytes(11 << 20))
    sent = []

    def fail_once(method, key, environ):
        if "uploadId" in (query := parse_qs(environ["QUERY_STRING"])):
            sent.append(part := query.get("partNumber", ["end"])[0])
            if part in ("2", "end") and sent.count(part) == 1:
                raise s3.Refusal(500, "InternalError", "Please try again")

    store.hook, numbers = fail_once, random.getstate()
    commit(store, path)
    assert sorted(sent) == ["1", "2", "2", "3", "end", "end"]
    assert ("GET", "checkpoint-1/large") not in store.requests
    assert store.files("checkpoint-1") == files(path)
    assert random.getstate() == numbers


def test_keys_for_one_folder_can_start_in_it(tmp_path, store, uploader):
    def only_the_run(method, key, environ):
        path = environ["PATH_INFO"][1:].partition("/")[2] or parse_qs(environ["QUERY_STRING"]).get("prefix", [""])[0]
        if not path.startswith("run/"):
            raise s3.Refusal(403, "AccessDenied", "Access Denied")

    store.hook = only_the_run
    assert uploader.store.list_checkpoints() == []
    mirror(uploader, save(tmp_path, 1, 1))
    assert command.run("verify", store.url).status == 0


@pytest.mark.parametrize("part", ["", WEIGHTS])
def test_an_archived_checkpoint_stops_no_upload_and_is_never_deleted(tmp_path, store, uploader, log, part):
    mirror(uploader, save(tmp_path, 1, 1))
    archived = store.files("checkpoint-1")
    store.archive(f"checkpoint-1/{part}")
    for step, sequence in ((1, 2), (2, 3)):
        mirror(uploader, save(tmp_path, step, sequence), Retention(1))
    assert (store.folders(), store.files("checkpoint-1")) == (["checkpoint-1", "checkpoint-2"], archived)
    assert sum("archived checkpoint-1 in" in line for line in log) == 1


def test_errors_and_logs_quote_no_credentials(store, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := "dummy-token-of-the-tests")

    def quote(method, key, environ):
        raise s3.Refusal(403, "AccessDenied", f"{environ['HTTP_AUTHORIZATION']} {s3.KEY} {s3.SECRET} {token} no entry")

    store.hook = quote
    with pytest.raises(MirrorError, match="no entry") as refused:
        open_bucket(store, patience=600).list_checkpoints()
    monkeypatch.setitem(sys.modules["fsspec"].config.conf["s3"], "endpoint_url", "http://a:hush@127.0.0.1:no-port")
    with pytest.raises(MirrorError, match=r"127\.0\.0\.1") as away:
        open_bucket(store).list_checkpoints()
    assert s3.KEY not in caplog.text
    for error in (refused.value, away.value):
        assert error.__context__ is None
        text = "".join(traceback.format_exception(error, limit=0))
        assert not [secret for secret in (s3.KEY, s3.SECRET, token, "hush") if secret in text]


def test_the_environment_alone_sets_the_endpoint(store):
    del sys.modules["fsspec"].config.conf["s3"]["endpoint_url"]
    client = open_bucket(store).bucket._fs.connect()
    assert client.meta.endpoint_url == f"http://127.0.0.1:{store.port}"


@pytest.mark.parametrize("typed", ["s3://b/My run", " S3://b/My run/ ", "\ufeffs3://b//My run//\r\n"])
def test_urls_as_people_type_them(typed):
    assert str(parse_url(typed, "url")) == "s3://b/My run"


@pytest.mark.parametrize(
    ("typed", "reason"),
    [
        ("s3://key:hush@b/run", "credentials"),
        ("s3://hush/hush@b/run", "credentials"),
        ("s3://b/run?secret=hush", "credentials"),
        ("https://key:hush@host/b", "AWS_ENDPOINT_URL"),
        ("b/hush", "must be a URL"),
        ("s3://", "a bucket"),
        ("s3://b/../hush", "a bucket"),
        (3, "must be a URL"),
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(typed, reason):
    with pytest.raises(MirrorError, match=reason) as raised:
        parse_url(typed, "url")
    assert "hush" not in str(raised.value)
