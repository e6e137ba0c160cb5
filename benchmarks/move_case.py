"""One rank's side of a move in the scale benchmark: move_case.py FOLDER LAYOUT save|load."""

import sys
from typing import Any
from unittest import mock

import numpy as np
import paddle.distributed as dist
from measure import SIZES, memory, report, reset_peak
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

from paddle_resume import ShardingIO, Trainer, TrainingArguments, cpu_fleet
from paddle_resume.formats.block_reader import BlockReader

MAIN_GRAD = {"bf16": True, "fp16_opt_level": "O1", "amp_master_grad": True}  # the CPU stays in float32
LAYOUTS: dict[str, dict[str, Any]] = {
    "stage 1": {"sharding": "stage1"},
    "split_param": {"sharding": "stage1", "sharding_parallel_config": "split_param", **MAIN_GRAD},
    "stage 3": {"sharding": "stage3"},
    "tensor": {"tensor_parallel_degree": dist.get_world_size()},
}


def measure_loads(folder: str) -> None:
    load, read_block, sizes = ShardingIO.load, BlockReader._read_block, []

    def counted(reader: BlockReader, file: Any, index: int, out: Any) -> None:
        sizes.append(out.size)
        read_block(reader, file, index, out)

    def measured(io: Any, *args: Any, **options: Any) -> Any:
        reset_peak()
        before = memory()
        restored = load(io, *args, **options)
        extra = memory("VmHWM") - max(before, memory())
        state = io._state
        held = sum(live.piece.nbytes for live in state.weights() + state.optimizer_state().listing())
        report(f"{folder}/rank-{dist.get_rank()}.json", held=held, read=sum(sizes), **{"extra memory": extra})
        return restored

    mock.patch.object(ShardingIO, "load", measured).start()
    mock.patch.object(BlockReader, "_read_block", counted).start()


def main(folder: str, layout: str, mode: str) -> None:
    cpu_fleet.enable()
    measure_loads(folder)
    quiet: dict[str, Any] = {
        "report_to": "none",
        "disable_tqdm": True,
        "device": "cpu",
        "per_device_train_batch_size": 1,
    }
    args = TrainingArguments(folder, max_steps=1, save_steps=1, **quiet, **LAYOUTS[layout])
    split = {"tensor_parallel_degree": args.tensor_parallel_degree, "tensor_parallel_rank": args.tensor_parallel_rank}
    config = LlamaConfig(**SIZES["large"], **split, num_attention_heads=8, tensor_parallel_output=False)
    samples = [{"input_ids": np.arange(8), "labels": np.arange(8)}] * 8
    Trainer(LlamaForCausalLM(config), args=args, train_dataset=samples).train(mode == "load")
    dist.barrier()  # a rank that exits early can crash the others


if __name__ == "__main__":
    main(*sys.argv[1:])
