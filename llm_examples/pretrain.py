"""Pretrain in PaddleNLP's manner: its sequential sampler, a scheduler of the script's own, and sharding."""

import options
import paddle
from corpus import read_text
from journal import Journal
from paddlenlp.trainer import set_seed
from paddlenlp.transformers import CosineAnnealingWithWarmupDecay
from paddlenlp.utils.batch_sampler import DistributedBatchSampler
from train_llama import ScriptArguments, Sequences, build_model, collate

from paddle_resume import Trainer, TrainingArguments


class PretrainingTrainer(Trainer):
    def _get_train_sampler(self) -> DistributedBatchSampler:
        return DistributedBatchSampler(
            self.train_dataset,
            batch_size=self.args.per_device_train_batch_size,
            num_replicas=self.args.dataset_world_size,
            rank=self.args.dataset_rank,
            drop_last=self.args.dataloader_drop_last,
        )


def main() -> None:
    script, args = options.parse(ScriptArguments, TrainingArguments)
    if args.max_steps <= args.warmup_steps:
        raise SystemExit(f"--max_steps ends the schedule, so it must be over --warmup_steps ({args.warmup_steps}).")
    paddle.set_device(args.device)
    set_seed(args.seed)
    schedule = CosineAnnealingWithWarmupDecay(
        max_lr=args.learning_rate,
        min_lr=args.learning_rate / 10,
        warmup_step=args.warmup_steps,
        decay_step=args.max_steps,
    )
    trainer = PretrainingTrainer(
        model=build_model(script),
        args=args,
        train_dataset=Sequences(read_text(script.text), script.sequence_length, script.max_samples),
        data_collator=collate,
        optimizers=(None, schedule),
        callbacks=[Journal(script.journal, args.process_index)],
    )
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    main()
