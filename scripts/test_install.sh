#!/usr/bin/env bash
# Installs the last commit from git into a clean environment, as a user would: first bare, then with [cpu].
# Usage: test_install.sh PYTHON
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
# Before 24.1, pip rejects such a URL unless it names a host.
source="git+file://localhost$checkout@$(git -C "$checkout" rev-parse HEAD)"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
"$1" -m venv "$work/venv"
cp -r "$checkout/tests" "$work"
cd "$work"
unset PYTHONPATH

venv/bin/pip install --quiet "paddle_resume @ $source"
if venv/bin/pip list --format freeze | grep -E '^paddle(paddle|nlp|formers)'; then
    echo "A bare install must bring neither Paddle nor a host." >&2
    exit 1
fi
venv/bin/paddle-resume verify tests/fixtures/format-1/sharded/checkpoint-4
{ venv/bin/python -c "from paddle_resume import Trainer" 2>&1 || true; } | grep "InstallError: paddle_resume needs Paddle"

venv/bin/pip install --quiet "paddle_resume[cpu] @ $source" hypothesis psutil pytest
venv/bin/python -m pytest -q --disable-warnings tests/hosts/each/test_installed.py
