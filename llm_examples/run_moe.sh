#!/usr/bin/env bash
# Train a mixture of experts, which are spread over the ranks. See launch.sh for DEVICE and RANKS.
#
#   llm_examples/run_moe.sh [config.json] --output_dir out/moe
exec "$(dirname "$0")/launch.sh" moe "$@"
