"""The probe beside eager output_attentions and TransformerLens, in float32. It draws docs/memory.png."""

import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from matplotlib.figure import Figure as Plot
from measuring import Figure
from readers import CAP_GIGABYTES, Reading, read

ROOT = Path(__file__).parents[2]
LENGTHS = (1000, 2000, 3000, 4000, 8000)
LENS_VERSION = "4.5.0"
WAYS = {
    "plain": ("Plain forward pass", {"color": "0.75", "linewidth": 6}),
    "probe": ("AttentionProbe", {"color": "#0072b2", "marker": "o"}),
    "eager": ("output_attentions=True", {"color": "#d55e00", "marker": "s"}),
    "lens": (f"TransformerLens {LENS_VERSION}, run_with_cache", {"color": "#009e73", "marker": "^"}),
}


def measure() -> Iterator[Figure]:
    curves = {}
    for way, (name, _) in WAYS.items():
        curves[way] = read(way, "float32", LENGTHS, _lens_python() if way == "lens" else sys.executable)
        for reading, plain in zip(curves[way], curves["plain"], strict=False):
            costs = f"{reading.seconds:.1f} s ({reading.seconds / plain.seconds:.2f}×), {reading.gigabytes:.2f} GB"
            yield Figure(
                f"{name}, {reading.length:,} tokens: {costs}", reading.gigabytes / plain.gigabytes, "×"
            )
        for length in LENGTHS[len(curves[way]) :][:1]:
            yield Figure(f"{name} passes {CAP_GIGABYTES} GB at", length, " tokens")
    pairs = [pair for way in ("eager", "lens") for pair in zip(curves[way], curves["probe"], strict=False)]
    yield Figure(
        "largest relative gap in mass", max(abs(a.mass / b.mass - 1) for a, b in pairs), at_most=1e-3
    )
    _plot(curves).savefig(ROOT / "docs/memory.png", dpi=130)


def _lens_python() -> str:
    python = ROOT / ".cache/lens/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    wanted = ["torch==2.13.0", f"transformer-lens=={LENS_VERSION}"]
    subprocess.run(
        [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", *wanted], check=True
    )
    return str(python)


def _plot(curves: dict[str, list[Reading]]) -> Plot:
    plot = Plot(figsize=(7, 4), layout="constrained")
    axes = plot.subplots()
    for way, (name, style) in WAYS.items():
        lengths, peaks = zip(*((reading.length, reading.gigabytes) for reading in curves[way]), strict=True)
        axes.plot(lengths, peaks, label=name, **style)
        for failed in LENGTHS[len(lengths) :][:1]:
            axes.plot([lengths[-1], failed], [peaks[-1], CAP_GIGABYTES], ":", color=style["color"])
            axes.plot(failed, CAP_GIGABYTES, "x", color="black")
    axes.axhline(CAP_GIGABYTES, color="0.5", linewidth=0.8)
    axes.text(LENGTHS[-1], CAP_GIGABYTES + 0.2, f"× out of memory at a cap of {CAP_GIGABYTES} GB", ha="right")
    axes.set(xlabel="Prompt tokens", ylabel="Peak memory of the process (GB)", ylim=(0, CAP_GIGABYTES + 1.5))
    axes.set_title("Reading attention on SmolLM2-135M in float32", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="center right")
    return plot
