#!/usr/bin/env bash
# Tests against real servers and engines on loopback. A missing one fails.
# Usage: scripts/integration.sh [PART...]    (default: llama accelerate vllm)
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
export PYTEST_ADDOPTS="--tb=short ${PYTEST_ADDOPTS:-}"

# llama.cpp comes from conda-forge through micromamba, unless LLAMA_SERVER names a llama-server of your own.
test_llama() {
    export LLAMA_SERVER=${LLAMA_SERVER:-$PWD/.cache/llama/bin/llama-server}
    if [ ! -x "$LLAMA_SERVER" ]; then
        command -v micromamba >/dev/null || { echo "Install micromamba, or set LLAMA_SERVER." >&2; exit 1; }
        micromamba create --quiet --yes --prefix "$PWD/.cache/llama" --channel conda-forge 'llama.cpp=*=cpu*'
    fi
    pytest --quiet tests/integration/test_llama_cpp.py
}

test_accelerate() {
    pytest --quiet tests/integration/test_accelerate.py
}

test_vllm() (
    source scripts/vllm_venv.sh
    pytest --quiet tests/integration/vllm
    # vLLM holds transformers back, so the probe must equal eager attention there too.
    python -c 'import transformers; print("Parity under transformers", transformers.__version__)'
    OMP_NUM_THREADS=1 pytest --quiet --numprocesses 2 tests/attention tests/engines/test_engine.py
)

# For CI, which has time for one start of the engine.
test_vllm_brief() (
    source scripts/vllm_venv.sh
    pytest --quiet tests/integration/vllm/test_offline.py::test_rope_and_stop_strings_give_transformers_replies
)

[ $# -gt 0 ] || set -- llama accelerate vllm
for part in "$@"; do
    "test_$part"
done
