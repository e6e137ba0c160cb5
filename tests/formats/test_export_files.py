"""What export writes, what it refuses, and what it leaves when it is stopped."""

import itertools
import json
import os
import pickle
import random
import signal
import subprocess
import sys
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import SafetensorError
from safetensors.numpy import load_file

from tests.kit.command import PROJECT, flat, fused, ok, piece_of, run, save, snapshot
from tests.kit.files import flip_bit

pytestmark = pytest.mark.quick

ONES = np.ones(4, "float32")
OF_A_TRAINER = {"config.json": {}, "trainer_state.json": {"best_model_checkpoint": "out/checkpoint-1"}}


def test_weights_are_converted_and_cut_into_files(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_resume.formats.checkpoint.CHUNK", 7)
    master = np.random.RandomState(0).randn(6, 8).astype("float32")
    half = master.astype(ml_dtypes.bfloat16)
    path = save(tmp_path, 1, {"a": half, "a/master": master, "b": half, "c": ONES, "d": np.array(3)}, cut=fused)
    ok("export", path, tmp_path / "export", "--dtype", "float16", "--shard-size", "110")
    index = json.loads((tmp_path / "export/model.safetensors.index.json").read_text())
    shards = {file.name: load_file(file) for file in sorted((tmp_path / "export").glob("*.safetensors"))}
    assert [sorted(shard) for shard in shards.values()] == [["a"], ["b", "c"], ["d"]]
    assert index["metadata"]["total_size"] == 96 + 96 + 8 + 8
    halves = {"a": master, "b": half.astype("float32"), "c": ONES}
    for name, array in ({name: array.astype("float16") for name, array in halves.items()} | {"d": np.array(3)}).items():
        np.testing.assert_array_equal(shards[index["weight_map"][name]][name], array, strict=True)


def test_side_files_go_along_but_not_the_layout_nor_what_a_link_leads_to(tmp_path):
    config = {"size": 1, "tensor_parallel_degree": 2, "text": {"virtual_pp_degree": 2, "use_parallel_residual": True}}
    files = OF_A_TRAINER | {"config.json": config, "vocab/merges.txt": "a b", "model_state.pdparams": "", "chat": ""}
    path = save(tmp_path, 1, files=files)
    (path / "from a script").write_text("")
    (path / "chat").write_text("edited")
    (tmp_path / "private").write_text("")
    (path / "link").symlink_to(tmp_path / "private")
    report = ok("export", path, tmp_path / "export", "--dtype", "float32")
    assert report["files"] == ["chat", "config.json", "from a script", "model.safetensors", "vocab/merges.txt"]
    assert [note.rpartition(": ")[2] for note in report["notes"]] == ["link.", "chat."]
    written = json.loads((tmp_path / "export/config.json").read_text())
    assert written == {"size": 1, "text": {"use_parallel_residual": True}, "dtype": "float32"}


def test_of_several_copies_it_takes_the_first_and_says_so(tmp_path):
    copies = [(piece_of("weight", ONES, **fields), ONES * 5) for fields in ({"rank": 1}, {"part": "tied"})]
    notes = ok("export", save(tmp_path, 1, more=copies, files=OF_A_TRAINER), tmp_path / "export")["notes"]
    assert [note.split()[1] for note in notes] == ["ranks", "pipeline's"]
    assert {name: list(each) for name, each in load_file(tmp_path / "export/model.safetensors").items()} == {
        "weight": [1, 1, 1, 1]
    }


def one_more(name, **fields):
    return {"more": [(piece_of(name, ONES, **fields), ONES)], "files": OF_A_TRAINER}


@pytest.mark.parametrize(
    ("saved", "words", "reason"),
    [
        (one_more("experts.0.w", expert=1), "", "experts.0.w. These experts are numbered per rank"),
        (one_more("qkv", part="tp0of2"), "", "qkv. Their tensor-parallel split is not known"),
        ({"tensors": {"big": ONES * 1e5}}, "--dtype fp16", "big has values too large for float16"),
        ({"files": {"lora_config.json": {"pissa": True}}}, "", "PiSSA"),
        ({"files": {"vera_config.json": {}}}, "", "VeRA"),
        (one_more("weight/moment2", part="flat[0:2]"), "--format unified", "weight/moment2. This optimizer state"),
        (one_more("weight/inner.moment1"), "--format unified", "weight/inner.moment1, for which"),
        ({"optimizer": None}, "--format unified", "no optimizer state"),
        (one_more("weight/moment1") | {"files": {}}, "--format unified", "not saved by a Trainer"),
    ],
)
def test_what_has_no_such_form_is_refused_by_name(tmp_path, saved, words, reason):
    printed = run("export", save(tmp_path, 1, **saved), tmp_path / "export", *words.split())
    assert (printed.status, reason in printed.err) == (2, True), printed
    assert os.listdir(tmp_path) == ["checkpoint-1"]


def test_a_run_on_accelerators_gets_a_generator_for_each_device(tmp_path):
    class Generator:
        def __setstate__(self, state):
            self.state = state

    class WithoutPaddle(pickle.Unpickler):
        def find_class(self, module, name):
            return Generator if name == "GeneratorState" else super().find_class(module, name)

    streams = {"python": random.getstate(), "numpy": (), "paddle/cpu": (1, 0, b"a"), "paddle/gpu": (2, 40, b"b")}
    state = {f"rng/{name}": each for name, each in streams.items()} | {"schedulers": [{"state": {"last_epoch": 1}}]}
    words = ["export", save(tmp_path, 1, **one_more("weight/moment1"), state=state), tmp_path / "export"]
    assert "--visible-cards" in run(*words, "--format", "unified").err
    ok(*words, "--format", "unified", "--visible-cards", "3")
    with (tmp_path / "export/rng_state_2.pth").open("rb") as file:
        _, second = WithoutPaddle(file).load()
    assert [each.state for each in second["cuda"]] == [(device, 2, 40, [98]) for device in range(3)]
    assert json.loads((tmp_path / "export/trainer_state.json").read_text()) == {"best_model_checkpoint": None}


def test_it_says_so_if_the_installed_safetensors_refuses_a_file(tmp_path, monkeypatch):
    def refuse(path, framework):
        raise SafetensorError("unknown variant `C64`")

    path = save(tmp_path, 1, files=OF_A_TRAINER)
    assert ok("export", path, tmp_path / "export")["notes"] == []
    monkeypatch.setattr("paddle_resume.formats.export.weights.safe_open", refuse)
    assert ok("export", path, tmp_path / "again")["notes"] == [
        "The installed safetensors cannot open model.safetensors: unknown variant `C64`."
    ]


def test_it_overwrites_only_when_asked_and_never_a_checkpoint(tmp_path, monkeypatch):
    path, other = save(tmp_path / "run", 1), save(tmp_path / "runs/other", 1)
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "file").write_text("")
    (tmp_path / "work/here").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work/here")
    (tmp_path / "export").mkdir()
    ok("export", path, tmp_path / "export")
    (tmp_path / "export/mine").write_text("")
    hidden = save(tmp_path / ".new.exporting", 1)
    before = snapshot(tmp_path)
    assert "overlap" in run("export", hidden, tmp_path / "new").err
    assert "--overwrite" in run("export", path, tmp_path / "export").err
    for target in (path, path.parent, path / "inside", other, tmp_path / "runs", "../../link", "../../file", ".", ".."):
        assert run("export", path, target, "--overwrite").status == 2, target
    assert snapshot(tmp_path) == before
    ok("export", path, tmp_path / "export", "--overwrite")
    assert os.listdir(tmp_path / "export") == ["model.safetensors"]
    flip_bit(path / "model-00001-of-00002.safetensors", -1)
    before = snapshot(tmp_path / "export")
    assert run("export", path, tmp_path / "export", "--overwrite").status == 1
    assert snapshot(tmp_path / "export") == before


def stopped_at_each_operation(source, target, number):
    """Forks an export for each of its file-system operations, and sends it the signal just before that one."""
    from paddle_resume.cli import exporting, main  # noqa: F401  Imported once for all.

    for last in itertools.count():
        assert main(["export", str(source.with_name("checkpoint-1")), str(target), "--overwrite"]) == 0
        assert os.listdir(target.parent) == [target.name], "the next export clears up"
        if not (child := os.fork()):
            counter = itertools.count()

            def hook(event, arguments, last=last, counter=counter):
                writes = event == "open" and arguments[2] & os.O_CREAT
                if (writes or event in ("os.rename", "os.mkdir", "os.remove", "os.rmdir")) and next(counter) == last:
                    signal.raise_signal(number)

            sys.addaudithook(hook)
            os._exit(main(["export", str(source), str(target), "--overwrite", "--shard-size", "16"]))
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        held = {
            name: float(array[0]) for file in target.glob("*.safetensors") for name, array in load_file(file).items()
        }
        yield status, held, len(list(target.glob("*"))), len(list(target.parent.glob(".*/new")))
        if status == 0:
            return


def test_a_signal_at_any_instant_leaves_no_half_written_folder(tmp_path):
    for step in (1, 2):
        save(tmp_path / "run", step, {"a": ONES * step, "b": ONES * step}, files={"config.json": {}})
    script = """
import json, pathlib, signal, sys
from tests.formats.test_export_files import stopped_at_each_operation as stopped
signal.signal(signal.SIGINT, signal.default_int_handler)
folder = pathlib.Path(sys.argv[1])
ends = [list(stopped(folder / "run/checkpoint-2", folder / "to/export", number)) for number in (9, 15, 2)]
(folder / "ends").write_text(json.dumps(ends))
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=PROJECT, capture_output=True, timeout=200)
    assert (done.returncode, set(done.stderr.splitlines())) == (0, {b"Interrupted."})
    old, new, absent = [{"a": 1, "b": 1}, 2], [{"a": 2, "b": 2}, 4], [{}, 0]
    for expected, ends in zip((-9, 143, 130), json.loads((tmp_path / "ends").read_text()), strict=True):
        assert len(ends) > 10
        assert {status for status, *_ in ends[:-1]} == {expected}
        assert ends[-1] == [0, *new, 0]
        for _, held, files, drafts in ends:
            # Only SIGKILL can fall between the two renames, or leave a draft.
            assert [held, files] in (old, new, absent) if expected == -9 else [held, files] in (old, new) and not drafts


def test_memory_stays_near_one_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr("paddle_resume.formats.checkpoint.CHUNK", 1 << 18)
    monkeypatch.setattr("paddle_resume.formats.block_writer._IN_FLIGHT", 0)  # its blocks are large beside these tensors
    tensors = {f"w{index}": np.full((512, 1024), index, "float32") for index in range(24)}
    a, b = save(tmp_path / "a", 1, tensors, cut=flat), save(tmp_path / "b", 1, tensors, cut=fused)
    for words in (("verify", b, "--finite"), ("diff", a, b), ("export", b, tmp_path / "export", "--dtype", "bf16")):
        run(words[0], tmp_path / "none", *words[2:])  # for the imports
        tracemalloc.start()
        ok(*words)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        # Of 48 MiB, with a block of 4 MiB kept for each of up to four files.
        assert peak < 22 << 20, words
