#!/usr/bin/env bash
# Maps and explains one rule on SmolLM2-360M-Instruct, into results/demo.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
exec attnprobe demo "$@"
