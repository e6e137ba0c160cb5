"""A job of PaddleFormers resumes bit for bit on its layout, and moves to others with no declaration."""

import itertools
import shutil

import numpy as np
import pytest

from tests.kit import command, hosted, runs

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has such jobs", allow_module_level=True)

from tests.kit.jobs import LAYOUTS, MOE, STAGES, final_model, train

MODELS = {
    "ERNIE 4.5": ([], ["one", "tensor", "pipeline", "sharding"]),
    "tied Llama": (["model_name_or_path=./tied", "max_grad_norm=0"], ["one", "tensor", "pipeline"]),
    "ERNIE 4.5 MoE": (MOE, ["one", "tensor", "experts"]),
    "ERNIE 4.5 MoE in stages": ([*MOE, "model_name_or_path=./ernie4_5_moe_local"], ["pipeline", "experts"]),
    "adamw_custom": (["optim=adamw_custom", "split_param=false"], ["one", "sharding"]),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_job_moves_round_its_layouts_and_ends_where_the_unbroken_one_does(folder, model):
    overrides, layouts = MODELS[model]
    overrides = [*overrides, "packing=true"]  # a pipeline needs batches of one length
    for saved_on, moved_to in itertools.pairwise([*layouts, layouts[0]]):
        train(folder, *LAYOUTS[saved_on], *overrides, f"output_dir={saved_on}")
        source = f"resume_from_checkpoint={saved_on}/checkpoint-4"
        train(folder, *LAYOUTS[moved_to], *overrides, f"output_dir=from_{saved_on}", source)
        runs.assert_close_tensors(final_model(folder / f"from_{saved_on}"), final_model(folder / saved_on))
    train(folder, *LAYOUTS[saved_on], *overrides, "output_dir=again", source)
    runs.assert_same_tensors(final_model(folder / "again"), final_model(folder / saved_on))


def test_sharded_experts_move_to_a_higher_degree(folder):
    common = [*MOE, *LAYOUTS["experts"][1:]]
    train(folder, 4, *common)
    source = "resume_from_checkpoint=out/checkpoint-4"
    train(folder, 4, *common, "expert_model_parallel_size=4", "output_dir=moved", source)
    runs.assert_close_tensors(final_model(folder / "moved"), final_model(folder / "out"))


def _with_gate_before_up(weights):
    """Mend the host's final adapter, in which it lays each rank's gate and up side by side."""
    fused = {name: np.split(each, 4, -1) for name, each in weights.items() if name.endswith("up_gate_proj.lora_B")}
    return weights | {name: np.concatenate(parts[::2] + parts[1::2], -1) for name, parts in fused.items()}


def test_an_adapter_moves_between_tensor_parallel_and_one_rank(folder):
    for saved_on, moved_to in itertools.permutations(["tensor", "one"]):
        warnings = train(folder, *LAYOUTS[saved_on], *STAGES["LoRA"], f"output_dir={saved_on}")
        assert any("right only at this tensor-parallel degree" in each for each in warnings) == (saved_on == "tensor")
        (note,) = command.ok("export", folder / saved_on, folder / f"{saved_on} export")["notes"]
        assert "without tensor parallel" in note
        source = f"resume_from_checkpoint={saved_on}/checkpoint-4"
        train(folder, *LAYOUTS[moved_to], *STAGES["LoRA"], "output_dir=moved", source)
        finals = {moved_to: final_model(folder / "moved"), saved_on: final_model(folder / saved_on)}
        runs.assert_close_tensors(_with_gate_before_up(finals["tensor"]), finals["one"])
        shutil.rmtree(folder / "moved")
