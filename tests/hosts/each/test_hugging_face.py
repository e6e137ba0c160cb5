"""`export --format hf` gives what the host's save_pretrained gives, whatever layout saved the checkpoint."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import paddle
import pytest
from safetensors import deserialize

from paddle_resume import ShardingIO
from paddle_resume.state import conversion
from tests.kit import command, hosted, runs

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has conversion rules", allow_module_level=True)

from paddle.distributed.flex_checkpoint.dcp.sharded_weight import build_sharded_state_dict
from paddleformers import transformers as host

from tests.kit import jobs

SIZES = {
    "vocab_size": 32,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "fuse_rms_norm": False,
}
LLAMA, TIED = "model_name_or_path=./llama", {"tie_word_embeddings": True}
TENSOR, PIPELINE = ["tensor_model_parallel_size=2"], ["pipeline_model_parallel_size=2", "packing=true"]


def tensors_in(folder):
    """Return each tensor's type, shape and bytes."""
    found = [entry for file in folder.glob("*.safetensors") for entry in deserialize(file.read_bytes())]
    assert found
    return dict(found)


def assert_same_weights(folder, other):
    ours, theirs = tensors_in(folder), tensors_in(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []


def export(source, target, *options):
    command.ok("export", source, target, "--format", "hf", *options)
    return target


def refusal(source):
    printed = command.run("export", source, source.with_name("refused"), "--format", "hf")
    assert printed.status == 2
    return printed.err


def with_noise(model):
    for parameter in model.parameters():
        parameter.set_value(paddle.normal(0, 0.3, parameter.shape).astype(parameter.dtype))
    return model


def build(kind, dtype="float32", **changes):
    with host.model_utils.dtype_guard(dtype):
        return with_noise(kind(kind.config_class(**SIZES | {"tie_word_embeddings": False} | changes)))


def save(model, folder):
    io = ShardingIO(model)
    try:
        return io.save(folder, 1)
    finally:
        io.close()


def configure(model, **changes):
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))


@pytest.mark.parametrize(
    ("count", "overrides", "changes"),
    [
        (2, [], {}),
        (2, TENSOR, {}),
        (2, PIPELINE, {}),
        (2, [LLAMA, *TENSOR], TIED),
        (2, [LLAMA, *PIPELINE], TIED),
        (2, [*jobs.MOE, *TENSOR], {}),
    ],
    ids=["sharding", "tensor", "pipeline", "tied Llama, tensor", "tied Llama, pipeline", "split experts"],
)
def test_a_checkpoint_gives_the_final_model_of_its_job(folder, count, overrides, changes):
    configure(folder / "llama", **changes)
    jobs.train(folder, count, *overrides, "max_steps=4")
    assert_same_weights(export(folder / "out/checkpoint-4", folder / "hf"), folder / "out")
    ours, theirs = (json.loads((folder / each / "config.json").read_text()) for each in ("hf", "out"))
    assert ours == {key: value for key, value in theirs.items() if "parallel" not in key or key in ours}
    manifest = (folder / "out/checkpoint-4/manifest.json").read_text()
    assert manifest.count('"conversion_rules"') == 1


def test_a_job_trains_on_from_an_export_that_was_made_without_paddle(folder):
    jobs.train(folder, 1, "max_steps=4")
    without = "import sys; sys.modules.update(paddle=None, paddleformers=None); import paddle_resume.__main__"
    words = ["export", "out/checkpoint-4", "hf", "--format", "hf", "--max-shard-size", "40KB"]
    subprocess.run([sys.executable, "-c", without, *words], cwd=folder, check=True)
    assert len(list((folder / "hf").glob("model-*.safetensors"))) > 2
    for source in ("hf", "out"):
        jobs.train(folder, 1, f"model_name_or_path=./{source}", f"output_dir=from-{source}", "max_steps=4")
    assert_same_weights(folder / "from-hf", folder / "from-out")


def test_an_adapter_is_refused_with_a_way_out_that_works(folder):
    lora = [*jobs.STAGES["LoRA"], "max_steps=4"]
    jobs.train(folder, 1, *lora)
    assert "Export it with --format weights" in refusal(folder / "out/checkpoint-4")
    [note] = command.ok("export", folder / "out/checkpoint-4", folder / "adapter")["notes"]
    assert note.startswith("Load this adapter without tensor parallel")
    jobs.train(folder, 1, *lora, "lora_path=./adapter", "output_dir=again", "learning_rate=0.0", "min_lr=0.0")
    assert_same_weights(folder / "again", folder / "out")


@pytest.mark.parametrize(
    ("kind", "dtype", "changes"),
    [
        ("Ernie4_5ForCausalLM", "bfloat16", {"use_bias": True, **TIED}),
        ("Ernie4_5ForCausalLM", "float32", {"num_key_value_heads": 4}),
        ("LlamaForCausalLM", "bfloat16", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_a_model_is_exported_as_it_saves_itself(tmp_path, kind, dtype, changes):
    model = build(getattr(host, kind), dtype, **changes)
    model.save_pretrained(str(tmp_path / "host"))
    assert_same_weights(export(save(model, tmp_path / "run"), tmp_path / "hf"), tmp_path / "host")


def test_the_host_opens_an_export_of_another_type(tmp_path):
    model = build(host.Ernie4_5ForCausalLM)
    export(save(model, tmp_path / "run"), tmp_path / "hf", "--dtype", "float16")
    opened = host.Ernie4_5ForCausalLM.from_pretrained(str(tmp_path / "hf"))
    expected = {name: array.astype("float16") for name, array in runs.weights_of(model).items()}
    runs.assert_same_tensors(runs.weights_of(opened), expected)


class Experts(paddle.nn.Layer):
    """As in PaddleFleet, the rules see this stack of experts as one matrix."""

    def __init__(self):
        super().__init__()
        self.stack = self.create_parameter([2, 4, 6])

    def sharded_state_dict(self, structured_name_prefix=""):
        return build_sharded_state_dict({"stack": self.stack.reshape([-1, 6])}, None, structured_name_prefix)


def with_rules(*rules, **settings):
    """Return a model that has its rules as an attribute, as PaddleFleet's have."""
    shapes = {"wide": [4, 16], "narrow": [4, 8], "cube": [2, 3, 4]}
    model = paddle.nn.LayerDict({"p": paddle.nn.Layer(), "experts": Experts()})
    for name, shape in shapes.items():
        model["p"].add_parameter(name, model.create_parameter(shape))
    model.config = host.PretrainedConfig(**settings)
    model._gen_inv_aoa_config = lambda config: {"aoa_statements": [rule.format(config=config) for rule in rules]}
    return with_noise(model)


HEADS = "num_heads=4, num_key_value_groups=2"


@pytest.mark.parametrize(
    "rules",
    [
        ["p.wide^T -> a.b, dtype='bfloat16'", "p.narrow -> a.c, src_dtype='float32', dst_dtype='float16'"],
        ["p.wide -> a.b, dtype='bfloat16'", "a.b -> a.b, dtype='float32'"],
        ['p.cube -> a.b, permute="[1, 2, 0]"', "a.b -> a.c, a.d, axis=1p.wide -> _"],
        [f"p.wide -> a.q, a.k, a.v, fused_qkv_old, {HEADS}", f"a.q, a.v, a.k -> a.b, fused_qkv, {HEADS}"],
        [f"p.wide -> a.q, a.k, a.v, fused_qkv, {HEADS}", f"a.q, a.k, a.v -> a.b, fused_qkv_old, {HEADS}"],
        [f"p.wide -> a.b, fused_qkv_old, {HEADS}", "p.narrow -> a.c, fused_ffn"],
        ["p.wide -> a.gate, a.up, fused_ffn", "a.up, p.narrow -> a.b, fused_ffn", "a.gate^T -> a.gate"],
        ["experts.stack -> e.0, e.1, axis=0", "e.0^T -> e.0"],
    ],
)
def test_each_kind_of_rule_gives_what_paddle_gives(tmp_path, rules):
    model = with_rules(*rules)
    saver = host.model_utils.HFFormatFullParamSaver(model, model._gen_inv_aoa_config(model.config))
    saver.save_checkpoint(str(tmp_path / "host"))
    assert_same_weights(export(save(model, tmp_path / "run"), tmp_path / "hf"), tmp_path / "host")


@pytest.mark.parametrize(
    ("rule", "settings", "cause"),
    [
        ("p.wide -> a.{config.mistyped}", {}, "raised AttributeError"),
        ("p.gone -> a.b", {}, "there is no tensor p.gone"),
        ("p.wide -> a.b", {"using_sonic_moe": True}, "with using_sonic_moe"),
        ("p.wide -> a.{config.tensor_model_parallel_size}", {"tensor_model_parallel_size": 2}, "tensor-parallel"),
    ],
)
def test_a_model_with_unusable_rules_is_saved_and_only_its_export_fails(tmp_path, rule, settings, cause):
    checkpoint = save(with_rules(rule, **settings), tmp_path / "run")
    command.ok("verify", checkpoint)
    assert cause in refusal(checkpoint)


def test_rules_on_an_instance_tell_how_a_fused_weight_is_split_and_failing_ones_tell_nothing():
    fused = with_rules("p.wide -> a.gate, a.up, fused_ffn")
    assert conversion.find_blocks(conversion.rules_of(paddle.nn.Sequential(fused))) == {"p.wide": (1, 1)}
    assert conversion.rules_of(with_rules("p.wide -> a.{config.mistyped}")) == []


LOGITS = """
import sys
sys.modules["torchcodec"] = None  # PaddleFormers installs a port under this name, on which transformers trips
import numpy, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
numpy.save(sys.argv[2], model(torch.arange(4, 16)[None]).logits.detach().numpy())
"""


def test_transformers_gives_the_same_logits_for_llama(tmp_path):
    if not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")
    model = build(host.LlamaForCausalLM, _attn_implementation="eager")
    model.eval()
    export(save(model, tmp_path / "run"), tmp_path / "hf")
    # PaddleFormers hides torch from transformers in its own process.
    subprocess.run([sys.executable, "-c", LOGITS, tmp_path / "hf", tmp_path / "logits.npy"], check=True)
    # Only Paddle embeds the padding token as zeros, so the input has none.
    expected = model(paddle.arange(4, 16)[None], return_dict=True).logits.numpy()
    np.testing.assert_allclose(np.load(tmp_path / "logits.npy"), expected, rtol=0, atol=1e-5)
