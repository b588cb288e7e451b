from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from attnprobe_harness.checks.kind import Answer, CheckKind
from attnprobe_harness.parsing.base import canonical_key


def _short_name(value: Any) -> str:
    return canonical_key(value).removesuffix("case").removesuffix("_")


class LetterCase(CheckKind):
    """An answer with no letter that has a case is in neither."""

    form = Annotated[Literal["upper", "lower"], BeforeValidator(_short_name)]

    def __call__(self, answer: Answer) -> bool | None:
        is_in_case, letter = (str.isupper, "A") if self.value == "upper" else (str.islower, "a")
        if answer.finished:
            return is_in_case(answer.text)
        return None if is_in_case(answer.text + letter) else False
