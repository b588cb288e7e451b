#!/usr/bin/env bash
# Runs the study of results/study, or goes on where it stopped. The whole runs stay in results/study-full.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/venv.sh

for model in smol-360m smol-135m; do
    run=results/study-full/$model published=results/study/$model
    attnprobe run "results/study/$model.yaml" --model "$model" --out "$run"
    attnprobe explain "$run" --cells 1

    # The per-head tensors are ten times the size of all the rest, so they are not published.
    rm -rf "$published"
    mkdir -p "$published/figures"
    cp "$run"/{run.sqlite,summary.json,report.html} "$published"
    cp "$run"/figures/*.png "$published/figures"
done
