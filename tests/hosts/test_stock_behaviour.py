"""What users of the stock Trainer rely on still holds."""

import json
import multiprocessing
import shutil
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
import pytest
from paddlenlp import trainer as stock
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM
from paddlenlp.trl import SFTConfig, SFTTrainer

from paddle_resume import ResumeArguments, ResumeMixin, Trainer, TrainingArguments, UnsupportedError
from paddle_resume.state import rng
from tests.kit import data, models
from tests.kit.runs import (
    assert_exact,
    assert_exact_from_every_checkpoint,
    assert_same_tensors,
    build,
    checkpoints,
    names_in,
    run,
    run_stock,
    weights_of,
)

LLAMA = {"data": data.Tokens, "max_steps": 3, "save_steps": 3}


@pytest.mark.parametrize("background", [False, True])
def test_the_total_limit_deletes_only_our_own_checkpoints(tmp_path, background):
    run(tmp_path, max_steps=1)
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-1.bak")
    shutil.copytree(tmp_path / "checkpoint-1", tmp_path / "checkpoint-100")
    (tmp_path / "checkpoint-0").mkdir()
    (tmp_path / "checkpoint-0/notes.txt").write_text("mine")
    run(tmp_path, "auto", max_steps=5, save_total_limit=2, use_async_save=background)
    assert names_in(tmp_path) == ["checkpoint-0", "checkpoint-1.bak", "checkpoint-100", "checkpoint-4", "checkpoint-5"]


def scored(scores):
    """Options for a run whose evaluations give these scores, one for each step."""

    class Scores(stock.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_score"] = scores[state.global_step - 1]

    return {
        "callbacks": [Scores],
        "max_steps": len(scores),
        "evaluation_strategy": "steps",
        "eval_steps": 1,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
        "sampler": "paddle",
    }


@pytest.mark.parametrize("extra", [{}, {"use_async_save": True}, {"unified_checkpoint": True}], ids=str)
@pytest.mark.parametrize(("limit", "kept"), [(1, [2, 5]), (2, [2, 5]), (3, [2, 4, 5])])
def test_the_best_model_is_kept_and_loaded_at_the_end(tmp_path, limit, kept, extra, log):
    options = scored([1, 5, 2, 5, 3])
    expected = run_stock(tmp_path / "stock", **options)
    result = run(tmp_path / "ours", save_total_limit=limit, **options, **extra)
    assert_same_tensors(result.weights, expected.weights)
    assert names_in(tmp_path / "ours") == [f"checkpoint-{step}" for step in kept]
    state = result.trainer.state
    assert (state.best_metric, state.best_model_checkpoint) == (5, str(tmp_path / "ours/checkpoint-2"))
    assert result.trainer.args.load_best_model_at_end
    assert not any("Could not locate" in line for line in log)


@pytest.mark.parametrize("step", [3, 5])
def test_the_best_model_is_found_after_the_run_was_moved(tmp_path, step):
    options = scored([1, 5, 2, 4, 3])
    unbroken = run(tmp_path / "old", **options)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    resumed = run(moved, moved / f"checkpoint-{step}", save_total_limit=1, **options)
    assert_exact(resumed, unbroken, step)
    assert resumed.trainer.state.best_model_checkpoint == str(moved / "checkpoint-2")


def test_a_best_checkpoint_that_is_gone_is_reported(tmp_path, log):
    options = scored([1, 5, 2, 4, 3])
    run(tmp_path, **options)
    shutil.rmtree(tmp_path / "checkpoint-2")
    assert run(tmp_path, tmp_path / "checkpoint-3", **options).trainer.state.best_metric == 4
    assert any("The best checkpoint so far, checkpoint-2" in line for line in log)


def test_early_stopping_keeps_count_and_stays_stopped(tmp_path):
    options = scored([1, 5, 2, 4, 3, 9, 9])
    options["callbacks"].append(partial(stock.EarlyStoppingCallback, 3))
    unbroken = assert_exact_from_every_checkpoint(tmp_path, **options)
    assert unbroken.steps[-1][0] == 5
    assert run(tmp_path / "unbroken", "auto", **options).batches == []

    options["callbacks"][-1] = partial(stock.EarlyStoppingCallback, 4)
    assert [step for step, *_ in run(tmp_path / "unbroken", "auto", **options).steps] == [6, 7]


@pytest.mark.parametrize("options", [{}, {"max_steps": 8}, {"save_strategy": "epoch"}], ids=str)
def test_a_finished_run_trains_no_step_and_saves_nothing(tmp_path, options):
    unbroken = run(tmp_path, **options)
    manifests = [(folder / "manifest.json").read_bytes() for folder in checkpoints(tmp_path)]
    resumed = run(tmp_path, "auto", **options)
    assert resumed.batches == resumed.trainer.train_dataset.reads == []
    assert_exact(resumed, unbroken, unbroken.steps[-1][0])
    assert [(folder / "manifest.json").read_bytes() for folder in checkpoints(tmp_path)] == manifests


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.parametrize(("short", "long"), [({"max_steps": 4}, {"max_steps": 9}), ({}, {"num_train_epochs": 3})])
def test_a_finished_run_can_be_extended(tmp_path, strategy, short, long):
    options = {"lr_scheduler_type": "constant", "save_strategy": strategy}
    step = run(tmp_path / "out", **options, **short).steps[-1][0]
    assert_exact(run(tmp_path / "out", "auto", **options, **long), run(tmp_path / "long", **options, **long), step)


def test_new_flags_win_and_one_block_lists_them(tmp_path, log):
    run(tmp_path, max_steps=8, lr_scheduler_type="constant", wandb_api_key="hunter2")
    rates = []

    class Rates(stock.TrainerCallback):
        def on_optimizer_begin(self, args, state, control, optimizer, **kwargs):
            rates.append(optimizer.get_lr())

    log.clear()
    options = {"lr_scheduler_type": "constant", "wandb_api_key": "hunter3", "callbacks": [Rates]}
    run(tmp_path, "auto", max_steps=10, learning_rate=0.5, **options)
    assert rates == [0.5, 0.5]
    (block,) = [line for line in log if "Resuming from" in line]
    assert [line.strip() for line in block.splitlines()[1:]] == [
        "step: 8 of 10",
        "samples consumed: 32 (8 of them in epoch 2)",
        "layout: one process -> one process",
        "global batch: 4 -> 4",
        "changed flags, whose new values apply:",
        "--learning_rate: 0.02 -> 0.5",
        "--max_steps: 8 -> 10",
    ]
    assert not any(b"hunter" in path.read_bytes() for path in tmp_path.glob("*/*"))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("tied", [False, True])
def test_from_pretrained_opens_a_checkpoint(tmp_path, tied, background):
    result = run(tmp_path, model=partial(models.llama, tie_word_embeddings=tied), use_async_save=background, **LLAMA)
    folder = tmp_path / "checkpoint-3"
    assert_same_tensors(weights_of(AutoModelForCausalLM.from_pretrained(str(folder))), result.weights)
    assert stock.TrainerState.load_from_json(folder / "trainer_state.json").global_step == 3
    assert paddle.load(str(folder / "training_args.bin")).max_steps == 3


def test_an_adapter_is_saved_without_its_base_and_opens_with_from_pretrained(tmp_path, log):
    result = run(tmp_path, model=models.lora, **LLAMA)
    folder = tmp_path / "checkpoint-3"
    saved = json.loads((folder / "peft_model.safetensors.index.json").read_text())["weight_map"]
    assert all("lora_" in name or "norm" in name for name in saved)
    paddle.seed(7)
    assert_same_tensors(weights_of(LoRAModel.from_pretrained(models.llama(), str(folder))), result.weights)

    assert not any("frozen base model" in line for line in log)
    run(tmp_path, "auto", model=partial(models.lora, base_seed=8), **LLAMA)
    assert any("frozen base model is not the one" in line for line in log)


def test_a_prefix_resumes_and_opens_with_from_pretrained(tmp_path):
    from paddlenlp.peft import PrefixConfig, PrefixModelForCausalLM
    from paddlenlp.peft.prefix import llama_postprocess_past_key_value as postprocess

    def base():
        with rng.PrivateGenerators():
            paddle.seed(7)
            return models.llama()

    def prefixed():
        sizes = {"num_prefix_tokens": 2, "num_attention_heads": 2, "num_hidden_layers": 1, "hidden_size": 16}
        model = PrefixModelForCausalLM(base(), PrefixConfig(**sizes, dtype="float32"), postprocess)
        model.mark_only_prefix_as_trainable()
        return model

    result = assert_exact_from_every_checkpoint(tmp_path, model=prefixed, data=data.Tokens, save_steps=6)
    opened = PrefixModelForCausalLM.from_pretrained(base(), str(tmp_path / "unbroken/checkpoint-12"), postprocess)
    assert_same_tensors(weights_of(opened), result.weights)


def test_the_tokenizer_is_saved(tmp_path):
    from paddlenlp.transformers import BertTokenizer

    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nword\n")
    trainer = build(tmp_path, max_steps=1).trainer
    trainer.tokenizer = BertTokenizer(str(tmp_path / "vocab.txt"))
    trainer.train()
    assert BertTokenizer.from_pretrained(str(tmp_path / "checkpoint-1"))("word")["input_ids"] == [2, 5, 3]


def test_save_model_stays_the_hosts(tmp_path):
    result = run(tmp_path, model=models.llama, **LLAMA)
    result.trainer.save_model()
    assert (tmp_path / "model_state.pdparams").is_file()
    assert result.trainer.sharding_io is None


class Script(stock.Trainer):
    def _get_train_sampler(self):
        return data.make_sampler("pretraining", self.train_dataset, self.args)

    def _save_checkpoint(self, model, metrics=None):
        super()._save_checkpoint(model, metrics)
        with open(f"{self.args.output_dir}/checkpoint-{self.state.global_step}/mine.txt", "w") as file:
            file.write(str(self.state.global_step))


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("bases", [(ResumeMixin, Script), (Script, Trainer), (Trainer, Script)], ids=str)
def test_overrides_work_on_either_side_of_the_mixin(tmp_path, bases, background):
    trainer = type("Mine", bases, {})
    unbroken = assert_exact_from_every_checkpoint(tmp_path, trainer=trainer, use_async_save=background, save_steps=5)
    assert unbroken.seen[:6] == list(range(6))
    assert (tmp_path / "unbroken/checkpoint-10/mine.txt").read_text() == "10"


def test_a_mixin_that_could_have_no_effect_is_refused():
    with pytest.raises(UnsupportedError, match="Put it first"):
        type("Mine", (Script, ResumeMixin), {})


@dataclass
class Arguments(ResumeArguments, SFTConfig):
    pass


def test_over_the_sft_trainer_with_flags_from_the_command_line(tmp_path):
    class Mine(ResumeMixin, SFTTrainer):
        pass

    def train(*flags):
        words = f"--output_dir {tmp_path} --device cpu --max_steps 4 --save_steps 3 --report_to none".split()
        (args,) = stock.PdArgumentParser(Arguments).parse_args_into_dataclasses([*words, *flags])
        samples = [{key: data.Tokens()[index][key] for key in ("input_ids", "labels")} for index in range(30)]
        options = {"gen_args": None, "data_args": None, "do_generation": False, "tokenizer": object()}
        args.dataset_kwargs = {"skip_prepare_dataset": True}
        trainer = Mine(model=models.llama(), args=args, train_dataset=samples, data_collator=data.collate, **options)
        trainer.tokenizer = None
        trainer.train()
        return args, weights_of(trainer.model)

    _, unbroken = train()
    args, resumed = train("--resume_from_checkpoint", "Auto", "--checkpoint_timeout", "60")
    assert args.checkpoint_timeout == 60
    assert_same_tensors(resumed, unbroken)


def test_bypassed_overrides_and_flags_without_effect_are_named(tmp_path, log):
    class Mine(Trainer):
        def save_model(self, *args):
            raise AssertionError

        def _load_rng_state(self, checkpoint):
            pass

    flags = {
        "unified_checkpoint": True,
        "unified_checkpoint_config": "skip_save_model_weight",
        "ckpt_quant_stage": "O1",
    }
    run(tmp_path, trainer=Mine, max_steps=1, **flags)
    assert sum("Mine overrides save_model and _load_rng_state" in line for line in log) == 1
    (warning,) = [line for line in log if "no effect" in line]
    assert all(f"--{flag}" in warning for flag in flags)

    log.clear()
    run(tmp_path / "plain", max_steps=1, use_async_save=True)
    assert not [line for line in log if line.startswith("WARNING")]


def test_the_hosts_saver_pool_is_never_started(tmp_path):
    before = set(multiprocessing.active_children())
    trainer = build(tmp_path, use_async_save=True).trainer
    assert trainer.args.use_async_save
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize(("flag", "value"), [("enable_auto_parallel", True), ("flatten_param_grads", True)])
def test_unsupported_layouts_are_refused_by_name(tmp_path, flag, value):
    trainer = build(tmp_path).trainer
    setattr(trainer.args, flag, value)
    with pytest.raises(UnsupportedError, match=r"cannot checkpoint (auto parallel|--flatten_param_grads)"):
        trainer.train()


def test_a_script_can_save_after_training(tmp_path):
    result = run(tmp_path, max_steps=3, save_strategy="no", use_async_save=True, lr_scheduler_type="constant")
    result.trainer._save_checkpoint(result.trainer.model)
    options = {"max_steps": 5, "lr_scheduler_type": "constant"}
    assert_exact(run(tmp_path, "auto", **options), run(tmp_path / "long", **options), 3)


def test_our_arguments_are_stock_arguments(tmp_path):
    args = TrainingArguments(str(tmp_path), device="cpu")
    assert isinstance(args, stock.TrainingArguments)
    assert np.isfinite(args.to_dict()["checkpoint_timeout"])
