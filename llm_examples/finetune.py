"""Fine-tune a pretrained model, fully or by LoRA, with ResumeMixin over PaddleNLP's SFTTrainer."""

from dataclasses import dataclass, field
from typing import Any, Optional

import numpy as np
import options
import paddle
import pretrained
from journal import Journal
from json_lines import Pair, read_pairs
from numpy.typing import NDArray
from paddlenlp.datasets import MapDataset
from paddlenlp.peft import LoRAConfig, LoRAModel
from paddlenlp.trainer import set_seed
from paddlenlp.trl import SFTConfig, SFTTrainer
from paddlenlp.trl.llm_utils import get_lora_target_modules

from paddle_resume import ResumeArguments, ResumeMixin

IGNORED = -100


class FinetuningTrainer(ResumeMixin, SFTTrainer): ...


@dataclass
class FinetuningArguments(ResumeArguments, SFTConfig): ...


@dataclass
class ScriptArguments:
    data: str = field(metadata={"help": 'JSON Lines, each with a prompt in "src" and its answer in "tgt".'})
    model_name_or_path: str = field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A folder, or a name on the Hugging Face Hub."}
    )
    lora: bool = False
    lora_rank: int = 8
    journal: Optional[str] = field(default=None, metadata={"help": "A folder for each step's lines and loss."})  # noqa: UP045


def encode(tokenizer: Any, pair: Pair, most: int, path: str, line: int) -> dict[str, Any]:
    """Tokenise a sample so that only its answer is learnt. PaddleNLP's models take labels that are already shifted."""
    text, is_chat = pair.src, bool(tokenizer.chat_template)
    if is_chat:
        text = tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False)
    prompt = tokenizer(text, add_special_tokens=not is_chat)["input_ids"]
    if len(prompt) > most:
        raise SystemExit(
            f"{path}, line {line}: the prompt has {len(prompt)} tokens, which leaves the answer none of the {most}. "
            "Shorten it, or raise --max_seq_length."
        )
    answer = [*tokenizer(pair.tgt, add_special_tokens=False)["input_ids"], tokenizer.eos_token_id]
    labels = [IGNORED] * (len(prompt) - 1) + answer
    return {"input_ids": (prompt + answer[:-1])[:most], "labels": labels[:most], "sample": line}


def collate(samples: list[dict[str, Any]]) -> dict[str, NDArray[np.int64]]:
    """Pad the samples on the right. That needs no mask, since no token looks ahead."""
    longest = max(len(sample["labels"]) for sample in samples)

    def padded(key: str, filler: int) -> NDArray[np.int64]:
        return np.array([sample[key] + [filler] * (longest - len(sample[key])) for sample in samples], np.int64)

    lines = np.array([sample["sample"] for sample in samples], np.int64)
    return {"input_ids": padded("input_ids", 0), "labels": padded("labels", IGNORED), "sample": lines}


def main() -> None:
    script, args = options.parse(ScriptArguments, FinetuningArguments)
    pairs = read_pairs(script.data)
    folder = pretrained.find(script.model_name_or_path)
    tokenizer = pretrained.load_tokenizer(folder)
    samples = [encode(tokenizer, pair, args.max_seq_length, script.data, line) for line, pair in pairs.items()]

    paddle.set_device(args.device)
    set_seed(args.seed)
    model = pretrained.load_model(folder)
    if script.lora:
        rank, targets = script.lora_rank, get_lora_target_modules(model)
        model = LoRAModel(model, LoRAConfig(target_modules=targets, r=rank, lora_alpha=2 * rank, dtype="float32"))
        model.mark_only_lora_as_trainable()

    trainer = FinetuningTrainer(
        model=model,
        args=args,
        train_dataset=MapDataset(samples),
        tokenizer=tokenizer,
        data_collator=collate,
        callbacks=[Journal(script.journal, args.process_index)],
    )
    trainer.set_optimizer_grouped_parameters([each for each in model.parameters() if not each.stop_gradient])
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
