#!/usr/bin/env bash
# Prints the path of a Python of the given version: from PATH, from pyenv, or else made from conda-forge.
set -euo pipefail
version=$1
made="$(cd "$(dirname "$0")/.." && pwd)/.venv-python$version"

try() {
    if "$1" -c "import ensurepip, sys; print(sys.executable)" 2>/dev/null; then exit 0; fi
}

try "python$version"
if command -v pyenv >/dev/null; then
    for name in $(pyenv versions --bare); do
        if [[ $name == "$version".* ]]; then try "$(pyenv prefix "$name")/bin/python"; fi
    done
fi
try "$made/bin/python"
if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$made" --override-channels --channel conda-forge "python=$version" >&2
    try "$made/bin/python"
fi
echo "Python $version is needed. Put it on PATH, install micromamba, or name it with OLDEST_PYTHON=path." >&2
echo false
