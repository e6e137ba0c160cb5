#!/usr/bin/env bash
# Train in a hand-written Fleet loop, without a Trainer. See launch.sh for DEVICE and RANKS.
#
#   llm_examples/run_fleet_loop.sh [config.json] --output_dir out/loop
exec "$(dirname "$0")/launch.sh" fleet_loop "$@"
