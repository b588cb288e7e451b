#!/usr/bin/env bash
# Runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
OMP_NUM_THREADS=1 exec pytest --quiet --numprocesses 2 --dist worksteal -m "not slow" "$@"
