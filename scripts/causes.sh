#!/usr/bin/env bash
# Finds the causes and the fixes of results/study/causes, or goes on where it stopped. The runs stay in results/causes.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

# Exit code 1 says that a rule still fails, which is a result here.
find_fix() { attnprobe fix "$1" --steer || [ $? -eq 1 ]; }

for suite in smol-360m smol-360m-deep granite-350m smol-135m; do
    attnprobe run "results/study/causes/$suite.yaml" --model "${suite%-deep}" --out "results/causes/$suite"
    attnprobe explain "results/causes/$suite" --cells 1 --dose 0
done

# The doses give `fix` a bias to try.
attnprobe explain results/causes/smol-360m --cells 1 --dose 2 --dose 4
find_fix results/causes/smol-360m
attnprobe run results/study/causes/smol-360m-overreach.yaml --model smol-360m --out results/causes/smol-360m-overreach
attnprobe run results/study/causes/smol-360m-counter.yaml --model smol-360m --out results/causes/smol-360m-counter
find_fix results/causes/smol-360m-counter
