"""Train a small byte-level Llama on a text file.

    python llm_examples/train_llama.py --output_dir out --device cpu --save_steps 50 --resume_from_checkpoint auto

Only the import of Trainer and TrainingArguments differs from a stock PaddleNLP script.
"""

from dataclasses import dataclass, field
from typing import Any, Optional

import numpy as np
import paddle
from corpus import read_text
from journal import Journal
from numpy.typing import NDArray
from paddlenlp.trainer import PdArgumentParser, TrainerCallback, set_seed
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_resume import Trainer, TrainingArguments, cpu_fleet


@dataclass
class ScriptArguments:
    # PdArgumentParser does not read `str | None`.
    text: Optional[str] = field(default=None, metadata={"help": "A text file. Default: Python's reference topics."})  # noqa: UP045
    max_samples: int = field(default=0, metadata={"help": "Use only so many sequences of the text. 0 means all."})
    sequence_length: int = 64
    hidden_size: int = 64
    num_layers: int = 2
    dropout: float = 0.1
    journal: Optional[str] = field(default=None, metadata={"help": "A folder for each step's samples and loss."})  # noqa: UP045
    corrupt_step: int = field(default=0, metadata={"help": "Give this step random labels, to try --on_divergence."})


class Sequences(paddle.io.Dataset):
    """A text cut into sequences of `length` bytes, each labelled with the bytes that follow."""

    def __init__(self, text: bytes, length: int, most: int) -> None:
        self.tokens = np.frombuffer(text, np.uint8)
        self.length = length
        self.count = max(len(text) - 1, 0) // length
        self.count = min(self.count, most) if most > 0 else self.count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, Any]:
        window = self.tokens[index * self.length : (index + 1) * self.length + 1].astype(np.int64)
        return {"input_ids": window[:-1], "labels": window[1:], "sample": index}


@dataclass
class CorruptData(TrainerCallback):
    """This callback stands for a bad stretch of a corpus: it replaces the labels of one step with random bytes."""

    step: int

    def on_load_data_end(self, args: Any, state: Any, control: Any, inputs: dict[str, Any], **kwargs: Any) -> None:
        if state.global_step + 1 == self.step:
            inputs["labels"] = paddle.to_tensor(np.random.default_rng(0).integers(256, size=inputs["labels"].shape))


def collate(samples: list[dict[str, Any]]) -> dict[str, NDArray[np.int64]]:
    return {key: np.stack([sample[key] for sample in samples]) for key in samples[0]}


def build_model(script: ScriptArguments) -> LlamaForCausalLM:
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=script.hidden_size,
        intermediate_size=2 * script.hidden_size,
        num_hidden_layers=script.num_layers,
        num_attention_heads=4,
        max_position_embeddings=script.sequence_length,
    )
    model = LlamaForCausalLM(config)
    # PaddleNLP's Llama has no dropout of its own.
    for block in model.llama.layers:
        for branch in (block.self_attn.o_proj, block.mlp):
            branch.register_forward_post_hook(
                lambda layer, inputs, output: paddle.nn.functional.dropout(
                    output, script.dropout, training=layer.training
                )
            )
    return model


def main() -> None:
    cpu_fleet.enable()  # does nothing on an accelerator
    script, args = PdArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
    paddle.set_device(args.device)
    set_seed(args.seed)
    trainer = Trainer(
        model=build_model(script),
        args=args,
        train_dataset=Sequences(read_text(script.text), script.sequence_length, script.max_samples),
        data_collator=collate,
        callbacks=[Journal(script.journal, args.process_index), CorruptData(script.corrupt_step)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
