"""The fix `remind`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import Field

from attnprobe_harness.fixes.kinds.base import Fix, PromptDraft, Proposal, SearchHints
from attnprobe_harness.parsing.base import ConfigModel
from attnprobe_harness.parsing.numbers import TokenCount, WholeNumber


class RemindSettings(ConfigModel):
    """When a rule is repeated. With no threshold, it is repeated in every prompt."""

    past_tokens: TokenCount | None = None
    past_turn: Annotated[WholeNumber, Field(ge=1)] | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn the short form `remind: always` into a mapping with no threshold."""
        if isinstance(value, dict):
            return value
        if str(value).strip().lower() in ("true", "yes", "always"):
            return {}
        raise ValueError("should be always, {past_tokens: 8k} or {past_turn: 5}. For no reminder, remove it.")


class Remind(Fix[RemindSettings]):
    """Repeats a rule just before the user's last message."""

    form = RemindSettings
    family = "remind"
    priority: ClassVar[Mapping[str, int]] = {"distance": 2, "crowding": 3}

    def edit(self, draft: PromptDraft) -> None:
        is_long_enough = not self.value.past_tokens or draft.tokens > self.value.past_tokens
        is_late_enough = draft.turn > (self.value.past_turn or 0)
        if is_long_enough and is_late_enough:
            draft.before_question.append(draft.wordings[self.rule_id])

    def describe(self) -> str:
        phrase = "repeat the rule just before the question"
        if self.value.past_turn:
            phrase += f" after turn {self.value.past_turn:,}"
        if self.value.past_tokens:
            phrase += f" in prompts over {self.value.past_tokens:,} tokens"
        return phrase

    @classmethod
    def propose(cls, hints: SearchHints) -> Iterator[Proposal]:
        """Yield the reminders for `attnprobe fix` to try on a rule that the model stops obeying.

        One starts past the last turn or length at which the rule is obeyed, if known. Another is in every prompt.
        """
        if turn := hints.holds_to_turn:
            yield f"remind past turn {turn:,}", {"remind": {"past_turn": turn}}
        if tokens := hints.holds_to_tokens:
            yield f"remind past {tokens:,} tokens", {"remind": {"past_tokens": tokens}}
        yield "remind", {"remind": True}

    @classmethod
    def short_form(cls, data: Any) -> Any:
        return "always" if data == {} else data

    @property
    def depends_on_length(self) -> bool:
        return bool(self.value.past_tokens)

    @property
    def keeps_cache(self) -> bool:
        return False  # A reminder moves on with each turn, so a provider reads the turn before it again.

    @property
    def reads_whole_history(self) -> bool:
        return bool(self.value.past_turn)

    def require_context(self, has_conversations: bool) -> None:
        if self.value.past_turn and not has_conversations:
            raise ValueError("fixes: past_turn goes with conversations. With filler, give past_tokens.")
