"""The average of a real run's checkpoints, ours or stock, is that of the live weights, and from_pretrained opens it."""

from functools import partial

import numpy as np
import pytest
from paddlenlp import trainer as stock
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import LlamaForCausalLM

from tests.kit import command, data, models, runs
from tests.kit.export_runs import half

TOKENS = {"data": data.Tokens, "max_steps": 2, "save_steps": 1, "sampler": "paddle", "warmup_steps": 0}
HALF = TOKENS | {"model": half, "bf16": True, "fp16_opt_level": "O2"}


def assert_is_mean(found, first, second):
    assert first
    for name in first:
        assert (first[name] != second[name]).any(), name
        expected = np.average([first[name], second[name]], axis=0, weights=[1.0, 3.0])
        np.testing.assert_allclose(found[name], expected, rtol=3e-7, atol=1e-8, err_msg=name)


@pytest.mark.parametrize("kind", ["ours", "default", "unified"])
def test_the_mean_of_the_live_master_weights_opens_with_from_pretrained(tmp_path, kind):
    out, masters = tmp_path / "out", []

    class Keep(stock.TrainerCallback):
        def on_step_end(self, args, state, control, model, optimizer, **kwargs):
            moments = runs.moments_of(model, optimizer)
            masters.append({name: moments[f"{name}/master"].copy() for name in model.state_dict()})

    train = runs.run if kind == "ours" else runs.run_stock
    train(out, **HALF, callbacks=[Keep], unified_checkpoint=kind == "unified")
    report = command.ok("average", out, "--last", 2, "--weights", "1,3", "--dtype", "float32", "-o", tmp_path / "mean")
    assert [name for name in report["files"] if not name.endswith("config.json")] == ["model.safetensors"]
    assert_is_mean(runs.weights_of(LlamaForCausalLM.from_pretrained(str(tmp_path / "mean"))), *masters)


def test_adapters_are_averaged_only_on_one_base(tmp_path):
    def train(name, **options):
        model = runs.run(tmp_path / name, **TOKENS | options).trainer.model
        return {name: each.numpy() for name, each in model.get_trainable_state_dict().items()}

    first, second = train("a", model=models.lora), train("b", model=models.lora, init_seed=1)
    train("c", model=partial(models.lora, base_seed=8))
    printed = command.run("average", tmp_path / "a", tmp_path / "c", "-o", tmp_path / "mean")
    assert (printed.status, "different base models" in printed.err, "embed_tokens.weight" in printed.err) == (
        2,
        True,
        True,
    )
    command.ok("average", tmp_path / "a", tmp_path / "b", "--weights", "1,3", "-o", tmp_path / "mean")
    loaded = LoRAModel.from_pretrained(models.llama(), str(tmp_path / "mean")).state_dict()
    assert_is_mean({name.removeprefix("model."): each.numpy() for name, each in loaded.items()}, first, second)
