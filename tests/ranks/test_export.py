"""Real runs on real layouts, as the command and the reader see them, and as PaddleNLP loads their exports."""

import json
import random
from functools import partial
from unittest import mock

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddlenlp import trainer as stock
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer, BertTokenizer, LlamaForCausalLM

from paddle_resume import ShardingIO, open_checkpoint
from tests.kit import command, data, llms, runs
from tests.kit.forks import in_new_process
from tests.kit.layouts import LAYOUTS, SAVED_AT, SMOOTH, on_layout, train, whole

LLAMA = partial(llms.llama, **llms.FUSED, tie_word_embeddings=True)
TOKENS = {"data": partial(data.Tokens, 60), "max_steps": 4, "save_steps": 2}
SOURCES = ("tensor x pipeline", "stage 3")
SAVED = f"checkpoint-{SAVED_AT}"


def unified(source):
    target = source.with_name(f"{source.name}, unified") / SAVED
    command.ok("export", source / SAVED, target, "--format", "unified")
    return target


def resume_stock(source, **options):
    folder = source.with_name(f"{source.name}, unified")
    return runs.run_stock(folder, folder / SAVED, unified_checkpoint=True, **options | {"save_strategy": "no"})


class Draws(stock.TrainerCallback):
    """Makes every generator matter to the weights."""

    def on_step_end(self, args, state, control, model, **kwargs):
        weight = next(parameter for parameter in model.parameters() if not parameter.stop_gradient)
        noise = random.random() + np.random.rand() + paddle.rand([])
        if args.use_hybrid_parallel:  # otherwise the stock Trainer restores none of these
            with get_rng_state_tracker().rng_state("local_seed"):
                noise += paddle.rand([])
        weight.set_value(weight + 0.01 * noise)


class HalfLlama(LlamaForCausalLM):
    """The CPU has no half-precision matmul, so this loss does without."""

    def forward(self, input_ids, labels):
        with paddle.amp.auto_cast(False):
            loss = sum(((each.astype("float32") - 0.1) ** 2).mean() for each in self.parameters())
            return (loss * input_ids.astype("float32").mean(),)


def half():
    return HalfLlama(llms.llama().config).to(dtype="bfloat16")


def scaled(out, *resume, **options):
    """The CPU has no float16 either, but a scaler works in any type."""
    result = runs.build(out, **options)
    trainer = result.trainer
    # The scaler turns itself off unless it sees an accelerator.
    with mock.patch.object(paddle.base.libpaddle.Place, "is_gpu_place", return_value=True):
        trainer.do_grad_scaling, trainer.scaler = True, paddle.amp.GradScaler(True, 8.0, incr_every_n_steps=3)
    trainer.train(*resume)
    return runs.weights_of(trainer.model), trainer.scaler.state_dict()


def noisy(layout):
    return TOKENS | layout.options() | {"model": LLAMA, "sampler": "paddle", "callbacks": [Draws]}


def in_one_process(folder, layout):
    found = {}
    for source in SOURCES:
        command.ok("export", folder / source / SAVED, folder / f"{source}, weights", "--shard-size", "8kB")
        model = AutoModelForCausalLM.from_pretrained(str(folder / f"{source}, weights"))
        found[source, "loaded"] = runs.weights_of(model)
        unified(folder / source)
        options = SMOOTH | TOKENS | layout.options() | {"model": LLAMA, "sampler": "pretraining"}
        found[source, "stock"] = resume_stock(folder / source, **options)

    cases = {
        "noisy": noisy(layout),
        "half": TOKENS | {"model": half, "sampler": "paddle", "bf16": True, "fp16_opt_level": "O2"},
        "adapter": TOKENS | {"model": partial(llms.lora, folder / "base"), "sampler": "paddle"},
    }
    for name, options in cases.items():
        found[name] = runs.run(folder / name, **options)
        unified(folder / name)
        found[name, "stock"] = resume_stock(folder / name, **options)
    for dtype in ("bfloat16", "float32"):
        command.ok("export", folder / "half", folder / dtype, "--dtype", dtype)
        found[dtype] = runs.weights_of(LlamaForCausalLM.from_pretrained(str(folder / dtype)))

    command.ok("export", folder / "split adapter" / SAVED, folder / "adapter, weights")
    adapter = LoRAModel.from_pretrained(llms.llama(**llms.FUSED), str(folder / "adapter, weights"))
    found["adapter, loaded"] = {name: each.numpy() for name, each in adapter.get_trainable_state_dict().items()}

    options = TOKENS | {"model": llms.llama, "sampler": "paddle"}
    found["scaled"] = scaled(folder / "scaled", **options)
    theirs = {"trainer": stock.Trainer, "arguments": stock.TrainingArguments, "unified_checkpoint": True}
    found["scaled", "stock"] = scaled(folder / "out", str(unified(folder / "scaled")), **options, **theirs)
    return found


def base_with_tokenizer(folder, layout):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello"]))
    tokenizer = BertTokenizer(str(folder / "vocab.txt"))
    ShardingIO(llms.llama(**llms.FUSED)).save(folder / "base", 0, write_files=lambda to: tokenizer.save_pretrained(to))
    command.ok("export", folder / "base", folder / "base, weights")
    loaded = AutoTokenizer.from_pretrained(str(folder / "base, weights"))
    return {"tokens": loaded("hello")["input_ids"]}


def on_source(folder, name, layout):
    return {name: train(folder / name, layout, model=LLAMA, sampler="pretraining")}


def on_tensor_ranks(folder, layout):
    options = noisy(layout)
    found = {"split noisy": runs.run(folder / "split noisy", **options)}
    found["split adapter"] = train(folder / "split adapter", layout, model=partial(llms.lora, folder / "base"))
    if paddle.distributed.get_rank() == 0:
        unified(folder / "split noisy")
    paddle.distributed.barrier()
    return found | {("split noisy", "stock"): resume_stock(folder / "split noisy", **options)}


def on_sharded_ranks(folder, layout):
    """From tied pipeline stages."""
    options = SMOOTH | TOKENS | layout.options() | {"model": LLAMA, "sampler": "pretraining"}
    return {"sharded stock": resume_stock(folder / SOURCES[0], **options)}


def visit_all(folder):
    found = on_layout(LAYOUTS["one process"], partial(base_with_tokenizer, folder))
    for name in SOURCES:
        found |= on_layout(LAYOUTS[name], partial(on_source, folder, name))
    found |= on_layout(LAYOUTS["tensor"], partial(on_tensor_ranks, folder))
    found |= on_layout(LAYOUTS["one process"], partial(in_one_process, folder))
    return found | on_layout(LAYOUTS["stage 1"], partial(on_sharded_ranks, folder))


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
    assert len(list((folder / f"{source}, weights").glob("*.safetensors"))) > 1
    assert "parallel" not in (folder / f"{source}, weights" / "config.json").read_text()


def test_an_adapter_from_tensor_ranks_opens_in_one_process(found, folder):
    expected = {name: array for name, array in whole(found["split adapter"], SAVED_AT).items() if "/" not in name}
    assert len(expected) == 12
    runs.assert_same_tensors(found["adapter, loaded"][0], expected)
    assert (
        json.loads((folder / "split adapter" / SAVED / "lora_config.json").read_text())["tensor_parallel_degree"] == 2
    )
    assert "parallel" not in (folder / "adapter, weights" / "lora_config.json").read_text()


def test_the_tokenizer_goes_along(found):
    assert found["tokens"] == [[2, 5, 3]]


def test_float32_weights_come_from_the_master_weights(found):
    run = found["half"][0]
    runs.assert_same_tensors(found["bfloat16"][0], run.weights)
    runs.assert_same_tensors(found["float32"][0], {name: run.moments[f"{name}/master"] for name in run.weights})
    name = "lm_head.weight"
    assert (found["float32"][0][name] != run.weights[name].view(ml_dtypes.bfloat16).astype("float32")).any()


@pytest.mark.parametrize("name", ["noisy", "half", "adapter", "split noisy"])
def test_the_stock_trainer_goes_on_bit_for_bit_from_a_unified_export(found, name):
    for resumed, unbroken in zip(found[name, "stock"], found[name], strict=True):
        assert resumed.first_step == SAVED_AT
        assert [rate for *_, rate in resumed.steps] == [rate for *_, rate in unbroken.steps[SAVED_AT:]]
        runs.assert_same_tensors(resumed.weights, unbroken.weights)
        runs.assert_same_tensors(resumed.moments, unbroken.moments)


def test_the_stock_trainer_gets_the_loss_scale(found):
    (weights, state), (expected_weights, expected) = found["scaled", "stock"][0], found["scaled"][0]
    assert (expected["scale"], expected["incr_count"]) == (16, 1)
    assert state == expected
    runs.assert_same_tensors(weights, expected_weights)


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
