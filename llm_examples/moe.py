"""Train a Llama with a mixture of experts in each block. The expert-parallel degree is the number of ranks."""

from dataclasses import dataclass, field
from typing import Any

import options
import paddle
from corpus import read_text
from experts import CHOSEN, Mixture
from journal import Journal
from paddlenlp.trainer import TrainerCallback, set_seed
from train_llama import ScriptArguments, Sequences, build_model, collate

from paddle_resume import Trainer, TrainingArguments


@dataclass
class MixtureArguments(ScriptArguments):
    num_experts: int = field(default=12, metadata={"help": "In each block. The number of ranks must divide it."})


class AverageExpertGradients(TrainerCallback):
    """A callback that turns an expert's summed gradient into a mean, so that its moments fit any number of ranks."""

    def on_optimizer_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        for parameter in model.parameters():
            if getattr(parameter, "no_sync", False):
                parameter.grad.detach().scale_(1 / args.world_size)


def main() -> None:
    script, args = options.parse(MixtureArguments, TrainingArguments)
    if script.num_experts < CHOSEN or script.num_experts % args.world_size:
        raise SystemExit(f"--num_experts must be at least {CHOSEN}, and a multiple of the {args.world_size} ranks.")
    paddle.set_device(args.device)
    set_seed(args.seed)
    paddle.seed(args.seed)  # the same on all ranks, while the weights are drawn
    model = build_model(script)
    for block in model.llama.layers:
        block.mlp = Mixture(script.hidden_size, script.num_experts)
    paddle.seed(args.seed + 1 + args.process_index)
    trainer = Trainer(
        model=model,
        args=args,
        train_dataset=Sequences(read_text(script.text), script.sequence_length, script.max_samples),
        data_collator=collate,
        callbacks=[AverageExpertGradients(), Journal(script.journal, args.process_index)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
