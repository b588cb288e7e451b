#!/usr/bin/env bash
# Checks the probe and the engine against eager attention on a CUDA card, then times them. Downloads no model.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch sees no CUDA card.")'
export HF_HUB_OFFLINE=1
pytest --quiet tests/attention/test_{probe,steering,layer}.py tests/engines/test_transformers_engine.py \
    tests/engines/passes/test_{interventions,runners}.py
python scripts/benchmark gpu
