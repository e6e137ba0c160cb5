"""PaddleFormers 1.2."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from paddle_resume import lineage
from paddle_resume.trainer.hosts.adapter import Adapter

_NO_FLEX = "it is for the flex format"
# These are named whenever they are on. The first four are by default.
_INERT = {
    "save_checkpoint_format": "checkpoints have one format; save_model() and --save_hf_steps still follow the flag",
    "load_checkpoint_format": "a checkpoint's format is told from its files",
    "save_to_hf": "weights keep Paddle's layout, so from_pretrained opens a checkpoint only after paddle-resume export",
    "convert_from_hf": "a resume converts nothing",
    "load_from_hf": "a resume converts nothing; load such weights with from_pretrained",
    "load_sharded_model_remap_parameter_name": "tensors go by their names in the model",
    "sharded_model_from_ema": "a resume loads the trained weights",
    "aoa_config": _NO_FLEX,
    "replicate_saved_into_local": _NO_FLEX,
    "flex_ckpt_comm_method": _NO_FLEX,
}
# These are named when they differ from the default.
_INERT_CHANGES = {
    "save_rng_states": "the generators are always saved",
    "load_via_cpu": _NO_FLEX,
    "optim_shard_num": "each rank writes one file of optimizer state",
}
_REFUSED = (
    # They keep checkpoints or an average of the weights in files and processes of their own.
    "enable_zero_cost_checkpoint",
    "zcc_save_ema_coef",
    "fuse_optimizer_states",
    # It reorders the experts' weights whenever training begins, and would do that to restored ones.
    "using_sonic_moe",
    # Its loaders reach other ranks than the one that `relay` stands in for.
    "distributed_dataloader",
)


class PaddleFormers(Adapter):
    name = "PaddleFormers"
    package = extra = "paddleformers"
    tested = "1.2.0"
    tested_paddle = "3.3.1"

    renamed: ClassVar[Mapping[str, str]] = {
        "tensor_parallel_degree": "tensor_model_parallel_size",
        "pipeline_parallel_degree": "pipeline_model_parallel_size",
        "sep_parallel_degree": "sep_parallel_size",
        "context_parallel_degree": "context_parallel_size",
    }
    bypassed = (
        *Adapter.bypassed,
        "_save_flex_model_state",
        "_save_flex_optimizer_state",
        "_load_flex_checkpoint",
        "_load_scheduler",
    )

    def inert(self, args: Any) -> dict[str, str]:
        stock = lineage.ancestor(type(args), "TrainingArguments")
        reasons = {name: reason for name, reason in _INERT.items() if getattr(args, name, None)}
        for name, reason in _INERT_CHANGES.items():
            if getattr(args, name, None) != getattr(stock, name, None):
                reasons[name] = reason
        return {f"--{name}": reason for name, reason in reasons.items()}

    def refused(self, trainer: Any) -> dict[str, object]:
        args = trainer.args
        return {f"--{name}": getattr(args, name, None) for name in _REFUSED} | {
            # Each of these spreads or keeps state in a way that no listing of pieces describes.
            "--optim muon": args.optim.value == "muon",
            "--context_parallel_size": getattr(args, "context_parallel_size", 1) > 1,
            "--expert_model_parallel_size": getattr(args, "expert_model_parallel_size", 1) > 1,
            # The host calls it after our restore.
            "resume_from_custom_func": getattr(trainer, "resume_from_custom_func", None),
            "a PaddleFleet model": getattr(trainer, "using_fleet_model", False),
        }

    def save_preprocessors(self, trainer: Any, folder: Path) -> None:
        if getattr(trainer.args, "save_tokenizer", True):
            super().save_preprocessors(trainer, folder)
        if getattr(trainer, "processing_class", None) is not None:
            trainer.processing_class.save_pretrained(str(folder))
        if getattr(trainer.args, "copy_custom_file_list", None):
            trainer.copy_custom_files(str(folder))
