"""The arguments that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class ScorerName(StrEnum):
    CHECK = "check"
    SELF = "self"
    JUDGE = "judge"


def share(description: str) -> Any:
    return typer.Option(metavar="X", parser=_parse_share, help=description)


def listed(text: str | None) -> list[str] | None:
    from attnprobe_harness.errors import InputError
    from attnprobe_harness.parsing.digit_groups import split_list

    try:
        return split_list(text) if text else None
    except ValueError as error:
        raise InputError(str(error)) from None


def _parse_share(text: str) -> float:
    from attnprobe_harness.parsing.numbers import parse_share

    try:
        return parse_share(text)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


Run = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")]
Model = Annotated[
    str, typer.Option("--model", "-m", help="A name in models.yaml, a Hugging Face id or a folder.")
]
SweptModel = Annotated[
    str | None, typer.Option("--model", "-m", help="The sweep's weights.  [default: the run's model]")
]
Models = Annotated[Path | None, typer.Option(help="The models file.  [default: ./models.yaml]")]
Judge = Annotated[str | None, typer.Option(metavar="MODEL", help="Another model, which judges each reply.")]
MaxCost = Annotated[
    float | None,
    typer.Option(metavar="X", help="Stop before this command spends more, at the entries' prices."),
]
ShardOption = Annotated[
    str | None,
    typer.Option("--shard", metavar="I/N", help="Do share I of N, counting from 0. `merge` joins them."),
]
ScorerOption = Annotated[ScorerName, typer.Option(case_sensitive=False, help="Whose verdict counts.")]
