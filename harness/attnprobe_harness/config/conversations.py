"""The schemas of a suite's `conversations`, `turns` and `tools`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import PlainSerializer, PlainValidator, ValidationInfo, field_validator, model_validator

from attnprobe_harness.logs.conversation import Tool, tool_names
from attnprobe_harness.logs.records import read_records
from attnprobe_harness.logs.tools import as_function, listed_tools
from attnprobe_harness.parsing.base import (
    OneOrMore,
    Spec,
    beside_file,
    canonical_key,
    matching_files,
    patterns_beside_file,
    refuse_repeats,
)
from attnprobe_harness.parsing.digit_groups import split_list

FORMS = "{file: logs.jsonl}, {files: [logs/*.jsonl]} or builtin"
MAX_TURN = 100_000
MOST_TURNS = 200  # that a suite lists


class Conversations(Spec):
    builtin: bool = False
    file: str | None = None
    files: Annotated[tuple[str, ...], OneOrMore] = ()
    key: str | None = None  # under which a record holds its messages
    join: bool = False
    calls: bool = True  # whether the built-in chats have tools

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, list):
            return {"files": value}
        if not isinstance(value, str):
            return value
        return {"builtin": True} if canonical_key(value).replace("_", "") == "builtin" else {"files": value}

    @field_validator("file")
    @classmethod
    def _absolute(cls, name: str, info: ValidationInfo) -> str:
        return str(beside_file(name, info))

    @field_validator("files")
    @classmethod
    def _absolute_patterns(cls, patterns: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        return patterns_beside_file(patterns, info)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.builtin + bool(self.file) + bool(self.files) != 1:
            raise ValueError(f"should be {FORMS}.")
        if not (self.calls or self.builtin):
            raise ValueError("calls: false goes with builtin: true. Your own logs are replayed as they are.")
        return self

    def paths(self) -> list[Path]:
        return [Path(self.file)] if self.file else matching_files(self.files, "conversations", "logs/*.jsonl")


def _turns(value: Any) -> tuple[int, ...] | Literal["all"]:
    typed = value if isinstance(value, list | tuple | range) else split_list(str(value))
    texts = [text for item in typed if item is not None and (text := str(item).strip().lower())]
    if texts == ["all"]:
        return "all"
    if not texts or not all(re.fullmatch(r"\d{1,9}(\.0)?", text) and float(text) for text in texts):
        raise ValueError("should be all, or turns such as [1, 5, 10]. The first turn is 1.")
    turns = sorted(int(float(text)) for text in texts)
    if turns[-1] > MAX_TURN or len(turns) > MOST_TURNS:
        raise ValueError(
            f"is over the limit of {MOST_TURNS} turns, up to turn {MAX_TURN:,}. Write all for more."
        )
    refuse_repeats(turns, "the turn")
    return tuple(turns)


def _tools(value: Any, info: ValidationInfo) -> list[Tool]:
    if isinstance(value, dict) and [canonical_key(key) for key in value] == ["file"]:
        path, value = beside_file(str(*value.values()), info), []
        for record in read_records(path):
            if record.problem:
                raise ValueError(f"{path}, line {record.line}: {record.problem}.")
            value += listed_tools(record.data)
        if not value:
            raise ValueError(f"{path} holds no tool.")
    elif isinstance(value, str):
        raise ValueError("should be {file: tools.json}, or a list of tools.")
    tools = []
    for number, data in enumerate(listed_tools(value), 1):
        if (tool := as_function(data)) is None:
            raise ValueError(
                f'tool {number} is no function. Write {{"name": ..., "description": ..., "parameters": ...}}.'
            )
        tools.append(tool)
    refuse_repeats(tool_names(tools), "the tool")
    return tools


Turns = Annotated[
    tuple[int, ...] | Literal["all"],
    PlainValidator(_turns),
    PlainSerializer(lambda turns: turns if turns == "all" else list(turns)),
]
Tools = Annotated[list[Tool], PlainValidator(_tools), PlainSerializer(list)]
