"""The fix `retry`."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from pydantic import Field

from attnprobe_harness.fixes.kinds.base import Fix, PromptDraft, Proposal, SearchHints
from attnprobe_harness.parsing.base import ConfigModel, Text
from attnprobe_harness.parsing.numbers import WholeNumber

PROPOSED_RETRIES = 2
MOST_RETRIES = 10


class RetrySettings(ConfigModel):
    """How often a reply that breaks the rule is asked for again. A number is a short form."""

    times: WholeNumber = Field(ge=1, le=MOST_RETRIES)
    """The most retries for one reply."""
    fallback: Text | None = None
    """The text that takes the reply's place if the last retry fails too; by default, the caller gets an error."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return value if isinstance(value, dict | RetrySettings) else {"times": value}


class Retry(Fix[RetrySettings]):
    """Checks each reply, and asks again with the rule as feedback if the reply breaks it."""

    form = RetrySettings
    family = "retry"
    acts_on_reply = True
    priority: ClassVar[Mapping[str, int]] = {"distance": 7, "crowding": 7}

    def edit(self, draft: PromptDraft) -> None:
        draft.retries[self.rule_id] = self.value

    def describe(self) -> str:
        times = "once" if self.value.times == 1 else f"up to {self.value.times} times"
        return f"check each reply, and ask again {times} if it breaks the rule"

    @classmethod
    def propose(cls, hints: SearchHints) -> Iterator[Proposal]:
        if hints.can_check_every_reply:
            yield "retry", {"retry": PROPOSED_RETRIES}

    @classmethod
    def short_form(cls, data: Any) -> Any:
        return data if "fallback" in data else data["times"]
