"""Writes a comparison of models to its folder, and to the terminal."""

from pathlib import Path

from rich.console import Group

from attnprobe_harness.compare.figure import ranking_figure
from attnprobe_harness.compare.ranked import Ranked
from attnprobe_harness.report.labels import engine_label, printable
from attnprobe_harness.report.page.cell_dialogs import CellDialogs
from attnprobe_harness.report.page.render import render_page
from attnprobe_harness.report.terminal_tables import column_table, plain_text, title_text
from attnprobe_harness.report.write import save_figure, write_outputs


def write_ranking(folder: Path, ranked: Ranked) -> None:
    png, svg = save_figure(ranking_figure(ranked), folder, "ranking")
    provenance = {
        name: " · ".join(
            filter(
                None,
                [version, engine_label(ranked.provenance[name]), f"{ranked.tokens[name]:,} prompt tokens"],
            )
        )
        for name, version in ranked.versions.items()
    }
    page = render_page("ranking.html", CellDialogs(), ranked=ranked, figure=svg, provenance=provenance)
    write_outputs(folder, page, ranked.summary(), [png, svg])


def ranking_table(ranked: Ranked) -> Group:
    columns = {name.lower(): [*map(printable, values)] for name, values in ranked.table().items()}
    lines = [ranked.scope, " ".join(ranked.grounds)]
    return Group(title_text(ranked.headline), *map(plain_text, lines), "", column_table(columns), "")
