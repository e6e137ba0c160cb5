"""Each of the host's checkpoint flags is honoured, named in the one warning, or refused by name."""

import re
from types import SimpleNamespace

import pytest

from paddle_resume import TrainingArguments, UnsupportedError
from tests.kit import data, hosted, models
from tests.kit.flags import FLAGS, VALUES, outcome
from tests.kit.hosted import stock
from tests.kit.runs import build, names_in, run

only_formers = pytest.mark.skipif(not hosted.IS_FORMERS, reason="PaddleFormers alone has it")
HONOURED = {
    *("resume_from_checkpoint", "save_strategy", "save_steps", "save_total_limit", "use_async_save"),
    *("ignore_load_lr_and_optim", "ignore_save_lr_and_optim", "load_best_model_at_end", "save_on_each_node"),
    *("save_tokenizer", "save_last_step", "save_hf_steps", "save_hf_total_limit", "save_hf_memory_growth_threshold"),
    "resume_from_huggingface_ckpt",  # only scripts read it
}
# These act only together with another flag, which is refused or named.
DEPENDENT = {
    *("zcc_workers_num", "zcc_pipeline_hooks_capacity_usage", "zcc_ema_interval", "zcc_ema_loss_threshold"),
    *("online_merge_ema", "flash_device_save_steps", "pdc_download_timeout"),
}


@pytest.mark.parametrize("name", sorted(set(FLAGS) - HONOURED - DEPENDENT))
def test_a_flag_that_is_not_honoured_is_named_once(tmp_path, name):
    (message,) = outcome(tmp_path, **{name: VALUES.get(name, True)})
    assert re.search(rf"--{name}\b", message)


REFUSED = {} if hosted.IS_FORMERS else {"--distributed_dataloader": {"distributed_dataloader": True}}
if hosted.IS_FORMERS:
    REFUSED |= {
        "--enable_zero_cost_checkpoint": {"enable_zero_cost_checkpoint": True},
        "--zcc_save_ema_coef": {"zcc_save_ema_coef": 0.9},
        "--fuse_optimizer_states": {"fuse_optimizer_states": True},
        "--using_sonic_moe": {"using_sonic_moe": True},
        "--optim muon": {"optim": hosted.module("trainer.trainer_utils").OptimizerNames.MUON},
    }


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_checkpointed_is_refused_before_the_first_step(tmp_path, name):
    (message,) = outcome(tmp_path, **REFUSED[name])
    assert f"cannot checkpoint {name} on {hosted.LOGGER}" in message
    assert names_in(tmp_path) == []


@only_formers
def test_a_function_that_would_load_over_the_restored_weights_is_refused(tmp_path):
    trainer = build(tmp_path).trainer
    trainer.resume_from_custom_func = print
    with pytest.raises(UnsupportedError, match="resume_from_custom_func"):
        trainer.train()


def test_the_default_flags_write_our_format_alone_and_raise_no_warning(tmp_path):
    result = run(tmp_path, max_steps=1)
    tensors = [f"{kind}-00001-of-00001.safetensors" for kind in ("model", "optimizer", "state")]
    others = ["manifest.json", "model.safetensors.index.json", "trainer_state.json", "training_args.bin"]
    assert names_in(tmp_path / "checkpoint-1") == sorted(tensors + others)
    assert result.warnings == []


def test_the_command_line_takes_use_async_save(tmp_path):
    words = ["--output_dir", str(tmp_path), "--device", "cpu", "--amp_master_grad", "false", "--use_async_save", "true"]
    (args,) = stock.PdArgumentParser(TrainingArguments).parse_args_into_dataclasses(words)
    assert args.use_async_save is True


@only_formers
def test_the_hosts_exports_and_its_last_save_go_on(tmp_path):
    run(tmp_path, model=models.llama, data=data.Tokens, max_steps=3, save_steps=2, save_hf_steps=2, save_last_step=True)
    assert names_in(tmp_path) == ["checkpoint-2", "checkpoint-3", "hf_checkpoint-2"]


@pytest.mark.parametrize("wanted", [True, pytest.param(False, marks=only_formers)])
def test_the_tokenizer_is_saved_as_asked(tmp_path, wanted):
    trainer = build(tmp_path, max_steps=1, **({} if wanted else {"save_tokenizer": False})).trainer
    saved = []
    trainer.tokenizer = SimpleNamespace(save_pretrained=lambda folder: saved.append("tokenizer"))
    trainer.processing_class = SimpleNamespace(save_pretrained=lambda folder: saved.append("processor"))
    trainer.train()
    assert saved == ["tokenizer"] * wanted + ["processor"] * hosted.IS_FORMERS
