from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from attnprobe_harness.checks.kind import Answer, CheckKind
from attnprobe_harness.schema.base import canonical_key


def _short_name(value: Any) -> str:
    return canonical_key(value).removesuffix("case").removesuffix("_")


class LetterCase(CheckKind):
    """An answer with no letter that has a case is in neither."""

    form = Annotated[Literal["upper", "lower"], BeforeValidator(_short_name)]

    def __call__(self, answer: Answer) -> bool:
        return answer.text.isupper() if self.value == "upper" else answer.text.islower()
