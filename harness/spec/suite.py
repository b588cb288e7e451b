"""The schema of suite.yaml."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from harness.spec.base import AnyCase, MaybeText, OneOrMore, Spec, Text, beside_file, refuse_repeats
from harness.spec.check import CANARY, Check
from harness.spec.grid import Depths, Lengths, TokenCount, parse_depths
from harness.spec.sampling import Sampling
from harness.spec.yaml_file import load_yaml, validate

SuiteSource = str | os.PathLike[str] | Mapping[str, Any]


class Recall(Spec):
    """A question that shows whether the model still knows a rule that it can obey by doing nothing."""

    question: Text
    check: Check = Check(contains=CANARY)

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"question": value} if isinstance(value, str) else value


class Rule(Spec):
    id: Text
    text: Text
    questions: Annotated[tuple[Text, ...], Field(min_length=1), OneOrMore]
    check: Check
    kind: Annotated[Literal["instruction", "prohibition"], AnyCase] = "instruction"
    recall: Recall | None = None

    @field_validator("questions")
    @classmethod
    def _distinct(cls, questions: tuple[str, ...]) -> tuple[str, ...]:
        refuse_repeats(questions, "the question")
        return questions


class Filler(Spec):
    source: Annotated[Literal["prose", "python-docs", "files"], AnyCase] = "files"
    files: Annotated[tuple[str, ...], OneOrMore] = ()

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        source = re.sub(r"[\s_]", "-", value.strip().lower())
        if source not in ("prose", "python-docs"):
            raise ValueError(f"{value!r} is not a filler. Use prose, python-docs or {{files: [docs/*.md]}}.")
        return {"source": source}

    @field_validator("files")
    @classmethod
    def _absolute(cls, patterns: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        folder = Path(glob.escape(str(beside_file(".", info))))
        return tuple(str(folder / Path(pattern).expanduser()) for pattern in patterns)

    @model_validator(mode="after")
    def _files_go_with_files(self) -> Self:
        if bool(self.files) != (self.source == "files"):
            raise ValueError("should be prose, python-docs or {files: [docs/*.md]}.")
        return self


class Suite(Spec):
    name: Text = "suite"
    system_prompt: MaybeText = ""
    context_prefix: MaybeText = ""
    context_suffix: MaybeText = ""
    rules: Annotated[tuple[Rule, ...], Field(min_length=1), OneOrMore]
    lengths: Lengths
    depths: Depths = parse_depths(["0%", "25%", "50%", "75%", "95%"])
    filler: Filler = Filler(source="prose")
    repeats: int = Field(10, ge=1)
    samples: int = Field(1, ge=1)
    seed: int = 0
    max_tokens: Annotated[TokenCount, Field(ge=1)] = 64
    sampling: Sampling = Sampling()

    @field_validator("rules")
    @classmethod
    def _distinct(cls, rules: tuple[Rule, ...]) -> tuple[Rule, ...]:
        refuse_repeats((rule.id for rule in rules), "the rule id")
        return rules

    @model_validator(mode="after")
    def _canaries_are_in_the_prompt(self) -> Self:
        """A check for a canary that the model never saw would pass or fail whatever the model did."""
        for rule in self.rules:
            shown = (self.system_prompt, self.context_prefix, self.context_suffix, rule.text, *rule.questions)
            for key, check in (("check", rule.check), ("recall", rule.recall and rule.recall.check)):
                if check and check.uses_canary and not any(CANARY in text for text in shown):
                    raise ValueError(
                        f"rule {rule.id}: {key} looks for {CANARY}, which the prompt never holds. "
                        f"Put {CANARY} in the rule's text, or give {key} something else to look for."
                    )
            for text in (*shown, str(rule.check.as_data())):
                for typo in set(re.findall(r"\{+\s*canary\s*\}+", text, re.IGNORECASE)) - {CANARY}:
                    if not typo.startswith(CANARY):
                        raise ValueError(f"rule {rule.id}: {typo} would not be filled in. Write {CANARY}.")
        return self


def load_suite(source: SuiteSource) -> Suite:
    if isinstance(source, Mapping):
        return validate(dict(source), Suite, "suite")
    path = Path(source)
    suite = load_yaml(path, Suite)
    return suite if "name" in suite.model_fields_set else suite.model_copy(update={"name": path.stem})
