#!/usr/bin/env bash
# Finds the cause in each cell of results/study/causes, or goes on where it stopped. The runs stay in results/causes.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

for suite in smol-360m smol-360m-deep granite-350m smol-135m; do
    attnprobe run "results/study/causes/$suite.yaml" --model "${suite%-deep}" --out "results/causes/$suite"
    attnprobe explain "results/causes/$suite" --cells 1 --dose 0
done
