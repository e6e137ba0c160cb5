"""Jobs of PaddleFormers, on forked ranks. That saves the half minute that the launcher takes for each job."""

import os
import runpy
import shutil
import sys
from pathlib import Path

from paddleformers.cli import launcher
from safetensors.numpy import load_file

from paddle_resume.cpu_fleet import formers
from paddle_resume.formers import rank
from tests.kit import runs
from tests.kit.forks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "llm_examples/formers"
STAGES = {
    "SFT": [],
    "LoRA": ["fine_tuning=lora"],
    "pretraining": ["stage=PT", "train_dataset_path=./pt.jsonl"],
    "DPO": ["stage=DPO", "train_dataset_path=./dpo.jsonl"],
}
_HALF = "gradient_accumulation_steps=1"  # keeps the global batch on two ranks that read different samples
LAYOUTS = {
    "one": [1],
    "tensor": [2, "tensor_model_parallel_size=2"],
    "pipeline": [2, "pipeline_model_parallel_size=2"],
    "sharding": [2, _HALF],
    "experts": [2, _HALF, "use_expert_parallel=true", "expert_model_parallel_size=2"],
}
# The host's own forward pass of ERNIE 4.5 MoE needs a GPU. This file has one for the CPU.
MOE = ["model_name_or_path=./ernie4_5_moe", f"custom_register_path={Path(__file__).with_name('moe_on_cpu.py')}"]
EXPERTS, EXPERT_INNER = 4, 16
TIED = {"model_type": "llama", "tie_word_embeddings": True}


def fill(folder):
    """Write the example's job with its data and models, and an ERNIE 4.5 MoE whose second layer has experts."""
    inputs = runpy.run_path(EXAMPLE / "make_inputs.py")
    inputs["write_all"](folder)
    shutil.copy(EXAMPLE / "sft.yaml", folder)
    block, hidden = "model.layers.1.mlp", inputs["HIDDEN"]
    shapes = {name: shape for name, shape in inputs["shapes"]().items() if not name.startswith(block)}
    shapes[f"{block}.gate.weight"] = (EXPERTS, hidden)
    shapes[f"{block}.moe_statics.e_score_correction_bias"] = (1, EXPERTS)
    for expert in ("shared_experts", *(f"experts.{number}" for number in range(EXPERTS))):
        shapes |= {f"{block}.{expert}.{name}_proj.weight": (EXPERT_INNER, hidden) for name in ("gate", "up")}
        shapes[f"{block}.{expert}.down_proj.weight"] = (hidden, EXPERT_INNER)
    config = {
        "model_type": "ernie4_5_moe",
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "use_bias": False,
        "moe_num_experts": EXPERTS,
        "moe_k": 2,
        "moe_intermediate_size": EXPERT_INNER,
        "moe_num_shared_experts": 1,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": 1,
        "moe_layer_interval": 1,
        "moe_capacity": [EXPERTS] * 3,
        "moe_use_aux_free": True,
    }
    inputs["write_model"](folder / "ernie4_5_moe", config, shapes)
    # A pipeline takes experts over the tensor-parallel group only with sequence parallel.
    inputs["write_model"](folder / "ernie4_5_moe_local", config | {"moe_group": "dummy"}, shapes)
    inputs["write_model"](folder / "tied", inputs["MODELS"]["llama"] | TIED, _without_head(inputs["shapes"]()))
    return folder


def _without_head(shapes):
    return {name: shape for name, shape in shapes.items() if name != "lm_head.weight"}


def _be_rank(folder, overrides, is_stock):
    os.chdir(folder)
    sys.argv, warnings = ["rank", "train", "sft.yaml", *overrides], []
    with runs.warnings_into(warnings):
        if is_stock:
            formers.enable()
        (launcher.launch if is_stock else rank.main)()
    return warnings


def train(folder, count, *overrides, is_stock=False):
    """Run the job on `count` ranks, and return the warnings of the first."""
    return on_ranks(count, _be_rank, folder, overrides, is_stock)[0]


def final_model(out):
    weights = {name: array for file in out.glob("*.safetensors") for name, array in load_file(file).items()}
    assert weights
    return weights
