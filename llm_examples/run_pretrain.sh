#!/usr/bin/env bash
# Pretrain a small Llama with sharding. See launch.sh for DEVICE and RANKS.
#
#   llm_examples/run_pretrain.sh [config.json] --output_dir out/pretrain
exec "$(dirname "$0")/launch.sh" pretrain "$@"
