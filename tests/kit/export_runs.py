"""The runs that test_export.py looks at, and PaddleNLP loading their exports."""

import gc
import random
from functools import partial

import numpy as np
import paddle
from paddle.distributed.fleet.meta_parallel import get_rng_state_tracker
from paddlenlp import trainer as stock
from paddlenlp.peft import LoRAModel
from paddlenlp.transformers import AutoModelForCausalLM, AutoTokenizer, BertTokenizer, LlamaForCausalLM

from paddle_resume import ShardingIO, Trainer
from tests.kit import command, data, llms, models, runs, scaling
from tests.kit.layouts import LAYOUTS, SAVED_AT, SMOOTH, on_layout, train

LLAMA = partial(llms.llama, **llms.FUSED, tie_word_embeddings=True)
TOKENS = {"data": partial(data.Tokens, 60), "max_steps": 4, "save_steps": 2}
ASYNC = {"unified_checkpoint": True, "unified_checkpoint_config": "async_save"}
AGAIN = ("--format", "unified", "--overwrite")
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


def scaled(host):
    return TOKENS | {"model": llms.llama, "sampler": "paddle", "fp16": True, "trainer": scaling.scaled(host, 8.0, ())}


def noisy(layout):
    return TOKENS | layout.options() | {"model": LLAMA, "sampler": "paddle", "callbacks": [Draws]}


def in_one_process(folder, layout):
    found = {}
    for source in SOURCES:
        command.ok("export", folder / source / SAVED, folder / f"{source}, weights", "--shard-size", "8kB")
        fused = LlamaForCausalLM.from_pretrained(str(folder / f"{source}, weights"), config=LLAMA().config)
        # PaddleNLP saves no config with the flags for fusing, and splits the weights as it loads them.
        plain = AutoModelForCausalLM.from_pretrained(str(folder / f"{source}, weights"))
        found[source, "loaded"] = runs.weights_of(fused)
        found[source, "logits"] = [model(paddle.arange(8).reshape([1, 8]))[0].numpy() for model in (fused, plain)]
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

    found["adapter, notes"] = command.ok("export", folder / "split adapter" / SAVED, folder / "adapter, weights")[
        "notes"
    ]
    adapter = LoRAModel.from_pretrained(llms.llama(**llms.FUSED), str(folder / "adapter, weights"))
    found["adapter, loaded"] = {name: each.numpy() for name, each in adapter.get_trainable_state_dict().items()}

    theirs = scaled(stock.Trainer) | {"arguments": stock.TrainingArguments, "unified_checkpoint": True}
    found["scaled"] = runs.run(folder / "scaled", **scaled(Trainer))
    found["scaled", "stock"] = runs.run(folder / "stock unified", str(unified(folder / "scaled")), **theirs)
    found["back again"] = runs.run(folder / "back", folder / "scaled, unified", **scaled(Trainer), save_strategy="no")
    found["scalers"] = [found[name].trainer.scaler.state_dict() for name in ("scaled", ("scaled", "stock"))]
    return found


def base_with_tokenizer(folder, layout):
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello"]))
    tokenizer = BertTokenizer(str(folder / "vocab.txt"))
    ShardingIO(llms.llama(**llms.FUSED)).save(folder / "base", 0, write_files=lambda to: tokenizer.save_pretrained(to))
    command.ok("export", folder / "base", folder / "base, weights")
    loaded = AutoTokenizer.from_pretrained(str(folder / "base, weights"))
    return {"tokens": loaded("hello")["input_ids"]}


def on_source(folder, name, layout):
    return {name: train(folder / name, layout, model=LLAMA, sampler="pretraining", **ASYNC)}


def on_tensor_ranks(folder, layout):
    options = noisy(layout)
    found = {"split noisy": runs.run(folder / "split noisy", **options)}
    found["split adapter"] = train(folder / "split adapter", layout, model=partial(llms.lora, folder / "base"))
    if paddle.distributed.get_rank() == 0:
        unified(folder / "split noisy")
    paddle.distributed.barrier()
    return found | {("split noisy", "stock"): resume_stock(folder / "split noisy", **options)}


def on_sharded_ranks(folder, layout):
    options = SMOOTH | TOKENS | layout.options() | {"model": LLAMA, "sampler": "pretraining"}
    skipping = TOKENS | layout.options() | {"model": half, "sampler": "paddle", "bf16": True, "fp16_opt_level": "O2"}
    skipping["unified_checkpoint_config"] = "skip_save_model_weight"
    unbroken = runs.run(folder / "skipping", unified_checkpoint=True, **skipping)
    runs.run(folder / "default order", **options | {"sampler": None})
    if paddle.distributed.get_rank() == 0:
        unified(folder / "skipping")
        command.ok("export", folder / "default order", unified(folder / "default order"), *AGAIN)
    paddle.distributed.barrier()
    return {
        "skipping": unbroken,
        ("skipping", "stock"): resume_stock(folder / "skipping", **skipping),
        "other order": runs.run(
            folder / "unused", folder / "default order, unified" / SAVED, **options | {"sampler": None}
        ),
        "sharded stock": resume_stock(folder / SOURCES[0], **options),
        "stock default": runs.run_stock(folder / "stock default", **options, wandb_api_key="hunter2"),
    }


def on_expert_ranks(folder, layout):
    found = {}
    for numbering in ("global", "per rank"):
        model = partial(models.Experts, numbering, paddle.distributed.get_rank(), 2)
        options = {"use_expert_parallel": True, "max_grad_norm": 0.0, "max_steps": 2, "save_steps": 2}
        found[numbering] = runs.run(folder / numbering, model=model, **options).weights
    return found


def visit_all(folder):
    gc.freeze()  # PaddleNLP's loaders collect garbage after every file
    found = on_layout(LAYOUTS["one process"], partial(base_with_tokenizer, folder))
    for name in SOURCES:
        found |= on_layout(LAYOUTS[name], partial(on_source, folder, name))
    found |= on_layout(LAYOUTS["data"], partial(on_expert_ranks, folder))
    found |= on_layout(LAYOUTS["tensor"], partial(on_tensor_ranks, folder))
    found |= on_layout(LAYOUTS["one process"], partial(in_one_process, folder))
    return found | on_layout(LAYOUTS["stage 1"], partial(on_sharded_ranks, folder))
