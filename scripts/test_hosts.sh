#!/usr/bin/env bash
# Builds the wheel, installs it into the other hosts' environments, and runs their tests in each, outside the checkout.
# Usage: test_hosts.sh PRIMARY_ENVIRONMENT OTHER_ENVIRONMENT...
set -euo pipefail
cd "$(dirname "$0")/.."
checkout=$PWD
primary=$(realpath --no-symlinks "$1")
shift
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# From a copy, since setuptools would put what an earlier build left in build/ into the wheel.
mkdir "$work/source"
cp -r paddle_resume pyproject.toml README.md "$work/source"
"$1/bin/pip" wheel --quiet --no-deps --wheel-dir "$work" "$work/source"
cp -r tests llm_examples "$work"

# Paddle 2.6 brings a zlib of its own, and Python crashes unless the system's is loaded first.
export LD_PRELOAD=libz.so.1
unset PYTHONPATH
export HOST_PYTHONS="env PYTHONPATH=$(printf %q "$checkout") $(printf %q "$primary/bin/python")"
for environment in "$@"; do
    "$environment/bin/pip" install --quiet --no-deps --force-reinstall "$work"/*.whl
done

jobs=()
for environment in "$@"; do
    bin=$(realpath --no-symlinks "$environment/bin")
    name=$(basename "$environment")
    pytest=("$bin/python" -m pytest -q --disable-warnings --basetemp "tmp$name")
    (cd "$work" && "${pytest[@]}" tests/hosts/each && DEVICE= "${pytest[@]}" tests/device -m each_host) >"$work/$name.log" 2>&1 &
    jobs+=("$!:$name")
    # Each host trades checkpoints with those before it.
    HOST_PYTHONS+=$'\n'$(printf %q "$bin/python")
done

status=0
for job in "${jobs[@]}"; do
    wait "${job%%:*}" || status=1
    echo "== ${job#*:}"
    cat "$work/${job#*:}.log"
done
exit $status
