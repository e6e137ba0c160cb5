"""This module has one adapter for each host, which says how that host differs from PaddleNLP 3.0."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from paddle_resume import lineage
from paddle_resume.trainer.hosts.protocols import Arguments, Trainer


class Adapter:
    """An adapter describes one host. The defaults are what all hosts have in common."""

    name: ClassVar[str]  # also the name of the host's logger
    package: ClassVar[str]
    since: ClassVar[int] = 0  # the first major version that this adapter is for
    tested: ClassVar[str]
    tested_paddle: ClassVar[str]
    extra: ClassVar[str]  # the extra of paddle_resume that installs the tested version

    # The code knows each flag by its name in PaddleNLP 3.0.
    renamed: ClassVar[Mapping[str, str]] = {}
    # Save and load methods that the stock checkpoint code goes through, and ours does not.
    bypassed: ClassVar[tuple[str, ...]] = (
        "save_model",
        "_save",
        "_rotate_checkpoints",
        "_sorted_checkpoints",
        "_load_from_checkpoint",
        "_load_from_peft_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_load_best_model_from_peft_checkpoint",
        "_set_state_dict_in_model",
    )

    def inert(self, args: Arguments) -> dict[str, str]:
        """Return this host's own checkpoint flags that are set and have no effect, each with the reason."""
        return {}

    def refused(self, trainer: Trainer) -> dict[str, object]:
        """Return the features that cannot be checkpointed on this host, each with whether the run uses it."""
        return {}

    def save_preprocessors(self, trainer: Trainer, folder: Path) -> None:
        """Write the tokenizer and its like into a checkpoint's folder, as the stock Trainer does."""
        if trainer.tokenizer is not None:
            trainer.tokenizer.save_pretrained(str(folder))


class PaddleNLP3(Adapter):
    """The rest of the code uses this host's names for flags."""

    name = "PaddleNLP"
    package = extra = "paddlenlp"
    since = 3
    tested = "3.0.0b4"
    tested_paddle = "3.3.1"


class PaddleNLP2(Adapter):
    name = "PaddleNLP"
    package = "paddlenlp"
    tested = "2.8.1"
    tested_paddle = "2.6.2"
    extra = "paddlenlp2"

    def refused(self, trainer: Trainer) -> dict[str, object]:
        # Its DistDataLoader sends batches to other ranks than `distributed_loader` expects.
        return {"--distributed_dataloader": trainer.args.distributed_dataloader}


_NO_FLEX = "it is for the flex format"
# The warning names these flags of PaddleFormers when they differ from the default.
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

    def inert(self, args: Arguments) -> dict[str, str]:
        stock = lineage.ancestor(type(args), "TrainingArguments")
        changed = (name for name in _INERT if getattr(args, name, None) != getattr(stock, name, None))
        return {f"--{name}": _INERT[name] for name in changed}

    def refused(self, trainer: Trainer) -> dict[str, object]:
        args = trainer.args
        return {f"--{name}": getattr(args, name, None) for name in _REFUSED} | {
            # It spreads its state in a way that no listing of pieces describes.
            "--optim muon": args.optim.value == "muon",
            # The host calls it after our restore.
            "resume_from_custom_func": getattr(trainer, "resume_from_custom_func", None),
        }

    def save_preprocessors(self, trainer: Any, folder: Path) -> None:
        if getattr(trainer.args, "save_tokenizer", True):
            super().save_preprocessors(trainer, folder)
        if getattr(trainer, "processing_class", None) is not None:
            trainer.processing_class.save_pretrained(str(folder))
        if getattr(trainer.args, "copy_custom_file_list", None):
            trainer.copy_custom_files(str(folder))


# Within one package, the newest version comes first.
ADAPTERS = (PaddleNLP3(), PaddleNLP2(), PaddleFormers())
