"""This module is one rank of a job. It puts our classes into the host's workflow, and then runs that."""

import functools
from importlib import import_module

from paddleformers.cli.hparams import parser
from paddleformers.cli.train import tuner
from paddleformers.cli.train.dpo import workflow as dpo
from paddleformers.cli.train.sft import workflow as sft
from paddleformers.utils.log import logger

from paddle_resume.cpu_fleet import formers as cpu
from paddle_resume.formers import job, streams


def main() -> None:
    """Run the job that sys.argv names, as `train FILE [KEY=VALUE ...]`."""
    settings = job.read_settings()
    if job.is_on_cpu(settings):
        cpu.enable()
    # The user's file comes first, since it may put Trainers of its own into the workflow.
    if custom_file := settings.pop(job.CUSTOM_FILE, None):
        parser._load_custom_template(custom_file)
    parser._TRAIN_ARGS[:] = job.argument_classes()
    trainers = [(sft, "SFTTrainer"), (dpo, "DPOTrainer")]
    if settings.get("stage") == job.DEEPSEEK:
        # Its model does not import on every build of Paddle, so other stages leave it alone.
        trainers.append((import_module("paddleformers.cli.train.deepseek_v3_pretrain.workflow"), "PretrainingTrainer"))
    for workflow, name in trainers:
        setattr(workflow, name, type(name, (job.RestartingMixin, job.DataMixin, getattr(workflow, name)), {}))
    for workflow, name in ((sft, "create_dataset_sft"), (dpo, "create_dataset")):
        setattr(workflow, name, functools.partial(streams.create_repeatably, getattr(workflow, name)))
    tuner.run_tuner(_adapted(settings))


def _adapted(settings: job.Settings) -> job.Settings:
    """Return the settings with what this command does by default."""
    adapted = {"save_on_signal": not settings.get("ignore_save_lr_and_optim")} | settings
    if "gradient_accumulation_steps" in settings:
        adapted.pop("global_batch_size", None)  # the host ignores it, and the job must train as it does there
    # With an average of the weights, the flag stays on so that the Trainer refuses it.
    if settings.get("enable_zero_cost_checkpoint") and settings.get("zcc_save_ema_coef") is None:
        logger.warning("enable_zero_cost_checkpoint is replaced by paddle_resume's background save, use_async_save.")
        adapted |= {"enable_zero_cost_checkpoint": False, "flash_device_save_steps": 0, "use_async_save": True}
    return adapted


if __name__ == "__main__":
    main()
