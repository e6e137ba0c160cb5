"""Train in a hand-written Fleet loop with sharding stage 1. ShardingIO saves and restores it; there is no Trainer."""

from dataclasses import dataclass

import options
import paddle
import paddle.distributed as dist
from corpus import read_text
from journal import Journal
from paddle.distributed import fleet
from train_llama import ScriptArguments, Sequences, build_model, collate

from paddle_resume import ShardingIO


@dataclass
class LoopArguments:
    output_dir: str
    max_steps: int
    save_steps: int
    global_batch_size: int
    learning_rate: float
    device: str = "cpu"
    seed: int = 42


def main() -> None:
    script, args = options.parse(ScriptArguments, LoopArguments)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    data = Sequences(read_text(script.text), script.sequence_length, script.max_samples)
    if min(args.max_steps, args.save_steps, args.global_batch_size) < 1 or args.global_batch_size % ranks:
        raise SystemExit(f"Steps must be positive, and --global_batch_size a positive multiple of the {ranks} ranks.")
    if not len(data):
        raise SystemExit(f"{script.text} is too short: it needs over {script.sequence_length} bytes.")

    paddle.set_device(args.device)
    paddle.seed(args.seed + rank)  # for dropout; Fleet hands rank 0's weights to all
    model = build_model(script)
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(args.learning_rate, args.max_steps)
    optimizer = paddle.optimizer.AdamW(schedule, parameters=model.parameters())
    if ranks > 1:  # on one rank, Fleet takes any model for a pipeline
        strategy = fleet.DistributedStrategy()
        strategy.hybrid_configs = {"dp_degree": 1, "mp_degree": 1, "pp_degree": 1, "sharding_degree": ranks}
        fleet.init(is_collective=True, strategy=strategy)
        model, optimizer = fleet.distributed_model(model), fleet.distributed_optimizer(optimizer)

    io = ShardingIO(model, optimizer)
    restored = io.load(args.output_dir, missing_ok=True)
    # The loop keeps its own place in the data. It counts samples, so the place holds on any number of ranks.
    done, consumed = (restored.step or 0, restored.extra["consumed"]) if restored else (0, 0)
    journal = Journal(script.journal, rank)

    for step in range(done + 1, args.max_steps + 1):
        positions = range(consumed + rank, consumed + args.global_batch_size, ranks)
        batch = collate([data[position % len(data)] for position in positions])
        loss = model(paddle.to_tensor(batch["input_ids"]), labels=paddle.to_tensor(batch["labels"]))[0]
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        consumed += args.global_batch_size
        journal.write(step=step, samples=batch["sample"].tolist(), loss=float(loss))
        print(f"step {step}: loss {float(loss):.6f} on rank {rank}", flush=True)
        if step % args.save_steps == 0 or step == args.max_steps:
            io.save(args.output_dir, step, extra={"consumed": consumed}, background=True, total_limit=2)
    io.wait()


if __name__ == "__main__":
    main()
