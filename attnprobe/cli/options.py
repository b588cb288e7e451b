"""The arguments and options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from attnprobe.api.options import parse_share_option


class ScorerName(StrEnum):
    """The choices of --scorer."""

    CHECK = "check"
    SELF = "self"
    JUDGE = "judge"


def share_option(help_text: str) -> Any:
    """Return an option whose value is a share, such as 0.2 or 20%."""
    return typer.Option(metavar="X", parser=_parse_share, help=help_text)


def _parse_share(text: str) -> float:
    try:
        return parse_share_option(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
ModelOption = Annotated[
    str, typer.Option("--model", "-m", help="A name in models.yaml, a Hugging Face id or a folder.")
]
RunModelOption = Annotated[
    str | None, typer.Option("--model", "-m", help="The sweep's weights.  [default: the run's model]")
]
ModelsFileOption = Annotated[Path | None, typer.Option(help="The models file.  [default: ./models.yaml]")]
RunSuiteOption = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The run's suite, which a Python check needs.")
]
RulesOption = Annotated[list[str] | None, typer.Option(metavar="ID", help="May be repeated.  [default: all]")]
JudgeOption = Annotated[
    str | None, typer.Option(metavar="MODEL", help="Another model, which judges each reply.")
]
MaxCostOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="Stop before this command spends more, at the entries' prices."),
]
TokenBudgetOption = Annotated[
    str | None, typer.Option("--budget", metavar="2m", help="Stop before sending more prompt tokens.")
]
ShardOption = Annotated[
    str | None,
    typer.Option("--shard", metavar="I/N", help="Do share I of N, counting from 0. `merge` joins them."),
]
ScorerOption = Annotated[ScorerName, typer.Option(case_sensitive=False, help="Whose verdict counts.")]
