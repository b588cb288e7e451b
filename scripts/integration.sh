#!/usr/bin/env bash
# Tests against real servers on loopback. A missing one fails. Arguments go to pytest.
# llama.cpp comes from conda-forge through micromamba, unless LLAMA_SERVER names a llama-server of your own.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

export LLAMA_SERVER=${LLAMA_SERVER:-$PWD/.cache/llama/bin/llama-server}
if [ ! -x "$LLAMA_SERVER" ]; then
    command -v micromamba >/dev/null || { echo "Install micromamba, or set LLAMA_SERVER." >&2; exit 1; }
    micromamba create --quiet --yes --prefix "$PWD/.cache/llama" --channel conda-forge 'llama.cpp=*=cpu*'
fi

exec pytest --quiet "${@:-tests/integration}"
