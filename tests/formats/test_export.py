"""Real runs on real layouts, as the command and the reader see them, and as PaddleNLP loads their exports."""

import json
import shutil

import ml_dtypes
import numpy as np
import paddle
import pytest
from safetensors.numpy import load_file

from paddle_resume import open_checkpoint
from tests.kit import command, runs
from tests.kit.export_runs import SAVED, SOURCES, visit_all
from tests.kit.forks import in_new_process
from tests.kit.layouts import SAVED_AT, whole

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("export")


@pytest.fixture(scope="module")
def found(folder):
    return in_new_process(visit_all, folder)


def tied_weights(tensors):
    weights = {name: array for name, array in tensors.items() if "/" not in name}
    return weights | {"lm_head.weight": weights["llama.embed_tokens.weight"]}


@pytest.mark.parametrize("source", SOURCES)
def test_the_reader_gives_every_tensor_whole(found, folder, source):
    checkpoint = open_checkpoint(folder / source / SAVED)
    runs.assert_same_tensors({name: checkpoint.read(name) for name in checkpoint.tensors}, whole(found[source], 2))


@pytest.mark.parametrize("source", SOURCES)
def test_from_pretrained_opens_the_export_of_any_layout(found, folder, source):
    runs.assert_same_tensors(found[source, "loaded"][0], tied_weights(whole(found[source], SAVED_AT)))
    np.testing.assert_allclose(*found[source, "logits"][0], rtol=0, atol=2e-6)
    assert len(list((folder / f"{source}, weights").glob("*.safetensors"))) > 1
    assert "parallel" not in (folder / f"{source}, weights" / "config.json").read_text()


def test_an_adapter_from_tensor_ranks_opens_in_one_process(found, folder):
    expected = {name: array for name, array in whole(found["split adapter"], SAVED_AT).items() if "/" not in name}
    assert len(expected) == 12
    assert "without tensor parallel" in found["adapter, notes"][0][-1]
    runs.assert_same_tensors(found["adapter, loaded"][0], expected)
    assert (
        json.loads((folder / "split adapter" / SAVED / "lora_config.json").read_text())["tensor_parallel_degree"] == 2
    )
    assert "parallel" not in (folder / "adapter, weights" / "lora_config.json").read_text()


def test_all_experts_are_exported_or_none(found, folder):
    first, second = found["global"]
    notes = command.ok("export", folder / "global", folder / "experts")["notes"]
    runs.assert_same_tensors(load_file(folder / "experts/model.safetensors"), second | first)
    assert len(second | first) == len(first) + 6
    assert "different values of routed" in notes[-1]
    printed = command.run("export", folder / "per rank", folder / "nowhere")
    assert (printed.status, "experts.0.weight" in printed.err, "declare_experts" in printed.err) == (2, True, True)


def test_the_tokenizer_goes_along(found):
    assert found["tokens"] == [[2, 5, 3]]


def test_float32_weights_come_from_the_master_weights(found):
    run = found["half"][0]
    runs.assert_same_tensors(found["bfloat16"][0], run.weights)
    runs.assert_same_tensors(found["float32"][0], {name: run.moments[f"{name}/master"] for name in run.weights})
    name = "lm_head.weight"
    assert (found["float32"][0][name] != run.weights[name].view(ml_dtypes.bfloat16).astype("float32")).any()


@pytest.mark.parametrize("name", ["noisy", "half", "adapter", "scaled", "split noisy", "skipping"])
def test_the_stock_trainer_goes_on_bit_for_bit_from_a_unified_export(found, name):
    for resumed, unbroken in zip(found[name, "stock"], found[name], strict=True):
        assert resumed.first_step == SAVED_AT
        assert [rate for *_, rate in resumed.steps] == [rate for *_, rate in unbroken.steps[SAVED_AT:]]
        runs.assert_same_tensors(resumed.weights, unbroken.weights)
        runs.assert_same_tensors(resumed.moments, unbroken.moments)


def test_a_run_can_come_back_from_its_export(found):
    runs.assert_same_tensors(found["back again"][0].weights, found["scaled"][0].weights)
    assert not any("DATA ORDER CHANGED" in warning for warning in found["back again"][0].warnings)
    assert any("DATA ORDER CHANGED" in warning and "export" in warning for warning in found["other order"][0].warnings)


def test_the_stock_trainer_gets_the_loss_scale(found):
    expected, resumed = found["scalers"][0]
    assert (expected["scale"], expected["incr_count"]) == (16, 1)
    assert resumed == expected


def test_the_stock_trainer_goes_on_from_another_layout(found):
    moves = [*((source, found[source, "stock"]) for source in SOURCES), (SOURCES[0], found["sharded stock"])]
    for source, ranks in moves:
        for resumed in ranks:
            assert resumed.first_step == SAVED_AT
            runs.assert_close_tensors(resumed.weights, tied_weights(whole(found[source], 4)))


def test_diff_measures_real_checkpoints_across_layouts(found, folder):
    a, b = (whole(found[source], SAVED_AT) for source in SOURCES)
    report = command.run("diff", *(folder / source / SAVED for source in SOURCES), "--json").json
    expected = {name: np.abs(a[name].astype(float) - b[name]).max() for name in a if (a[name] != b[name]).any()}
    assert expected
    assert {each["name"]: each["max_abs"] for each in report["tensors"]["different"]} == expected
    assert report["position"] == report["state"] == {}
    assert report["arguments"]["tensor_parallel_degree"] == {"a": 2, "b": 1}


def test_list_and_inspect_show_what_the_trainer_did(found, folder):
    run = found["noisy"][0]
    listed = command.ok("list", folder / "noisy")["checkpoints"]
    done = [(step, samples) for step, _, samples, _ in run.steps if step % 2 == 0]
    assert [(each["global_step"], each["consumed_samples"]) for each in reversed(listed)] == done
    report = command.ok("inspect", folder / SOURCES[0])
    assert (report["global_step"], report["max_steps"], report["arguments"]["learning_rate"]) == (4, 4, 1e-3)
    assert report["layout"]["description"] == "4 ranks (tensor parallel x2, pipeline parallel x2)"
    assert command.ok("verify", folder / SOURCES[0], "--finite")["ok"]


def test_list_and_inspect_tell_of_stock_checkpoints(found, folder):
    listed = command.ok("list", folder / "stock default")["checkpoints"]
    assert [(each["global_step"], each["consumed_samples"], each["auto"]) for each in listed] == [
        (4, 48, True),
        (2, 24, False),
    ]
    assert {(each["format"], each["state"], each["layout"]["description"]) for each in listed} == {
        ("stock default", "sound", "2 ranks (sharding stage 1 x2)")
    }
    assert command.run("latest", folder / "stock default").out == f"{folder}/stock default/checkpoint-4\n"
    assert command.ok("prune", folder / "stock default", "--keep", "1")["delete"] == []
    for name, result in (("stock default", found["stock default"][0]), ("stock unified", found["scaled"][0])):
        report = command.ok("inspect", folder / name, "--tensors")
        shapes = {each["name"]: tuple(each["shape"]) for each in report["tensors"] if each["section"] == "model"}
        assert (report["format"], report["global_step"], report["arguments"]["max_steps"]) == (name, 4, 4)
        assert shapes == {name: array.shape for name, array in result.weights.items()}
        assert "hunter2" not in str(report)


@pytest.mark.parametrize(
    ("name", "file"),
    [("stock default", "optimizer.shard01.pdopt"), ("stock unified", "model-00001-of-00001.safetensors")],
)
def test_verify_finds_what_it_can_in_stock_checkpoints(found, folder, tmp_path, name, file):
    copy = shutil.copytree(folder / name / "checkpoint-4", tmp_path / "checkpoint-4")
    (result,) = command.ok("verify", tmp_path, "--finite")["checkpoints"]
    assert not result["has_checksums"]
    content = (copy / file).read_bytes()
    arrays = paddle.load(str(copy / file), return_numpy=True) if name == "stock default" else load_file(copy / file)
    tensor, array = max(arrays.items(), key=lambda item: np.size(item[1]))
    (copy / file).write_bytes(content.replace(array.tobytes(), np.full_like(array, np.nan).tobytes()))
    assert command.run("verify", copy).status == 0
    (result,) = command.run("verify", copy, "--finite", "--json").json["checkpoints"]
    assert result["non_finite"] == [{"tensor": f"{tensor} in {file}", "nan": array.size, "infinite": 0}]
    (copy / file).write_bytes(content[:-100])
    printed = command.run("verify", copy)
    assert (printed.status, printed.out.count(f"{file} cannot be read")) == (1, 1)
    assert command.ok("list", tmp_path)["checkpoints"][0]["state"] == "damaged"


def test_exports_pass_for_complete_stock_folders(found, folder):
    for name in ("tensor x pipeline, unified", "half, unified", "adapter, unified", "stage 3, weights"):
        assert command.ok("verify", folder / name, "--finite")["ok"]
        options = ["--weights-only"] * name.endswith("weights")
        report = command.ok("diff", folder / name.partition(",")[0] / SAVED, folder / name, *options)
        assert report["tensors"]["compared"] >= 14


def test_diff_and_the_reader_take_stock_checkpoints(found, folder):
    assert command.ok("diff", folder / "scaled", folder / "stock unified")["tensors"]["compared"] == 5 * 21
    printed = command.run("diff", folder / "scaled" / SAVED, folder / "stock unified", "--json")
    assert (printed.status, printed.json["state"]["scaler.scale"]) == (1, {"a": 8, "b": 16})
    assert "hunter2" not in command.run("diff", folder / "stage 3", folder / "stock default").out
    assert command.ok("diff", folder / "stage 3", folder / "stock default", "--tolerance", "2e-6")["same"]
    weights, checkpoint = found["stock default"][0].weights, open_checkpoint(folder / "stock default")
    runs.assert_same_tensors({name: checkpoint.read(name) for name in weights if name in checkpoint.tensors}, weights)
    assert (checkpoint.step, open_checkpoint(folder / "float32").step) == (4, None)
    assert "stock format already" in command.run("export", folder / "stock default", folder / "nowhere").err
