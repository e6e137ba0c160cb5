#!/usr/bin/env bash
# Fine-tune a pretrained model on JSON Lines. See launch.sh for DEVICE and RANKS.
#
#   llm_examples/run_finetune.sh [config.json] --data train.jsonl --output_dir out/sft [--lora true]
RANKS=${RANKS:-1} exec "$(dirname "$0")/launch.sh" finetune "$@"
