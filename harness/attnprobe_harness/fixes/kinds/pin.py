"""The fix `pin`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from attnprobe_harness.fixes.kinds.base import Fix, PromptDraft, Proposal, SearchHints
from attnprobe_harness.parsing.base import typed_as


def _require_true(value: Any) -> bool:
    if str(value).strip().lower() not in ("true", "yes", "always"):
        raise ValueError("should be true. For no pin, remove it.")
    return True


class Pin(Fix[bool]):
    """Puts a rule at the end of the system message once compaction has dropped it from the prompt."""

    form = Annotated[bool, BeforeValidator(_require_true), typed_as({"enum": [True, "always"]})]
    family = "pin"
    priority: ClassVar[Mapping[str, int]] = {"distance": 0, "crowding": 0}

    def edit(self, draft: PromptDraft) -> None:
        if self.rule_id in draft.dropped and self.rule_id not in (*draft.rules_first, *draft.rules_last):
            draft.rules_last.append(self.rule_id)

    def describe(self) -> str:
        return "put the rule back at the end of the system prompt when compaction drops it"

    @classmethod
    def propose(cls, hints: SearchHints) -> Iterator[Proposal]:
        if hints.is_compacted:
            yield "pin", {"pin": True}

    @property
    def reads_whole_history(self) -> bool:
        return True

    def require_context(self, has_conversations: bool) -> None:
        if not has_conversations:
            raise ValueError("fixes: pin goes with conversations, since nothing drops a rule from filler.")
