#!/usr/bin/env bash
# Finds where SmolLM2-135M-Instruct loses a rule, why, and what brings it back, into results/demo.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
exec attnprobe demo "$@"
