"""The fix `examples`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from attnprobe_harness.fixes.kinds.base import Exchange, Fix, PromptDraft, Proposal, SearchHints
from attnprobe_harness.parsing.base import AnyCase, ConfigModel, OneOrMore

MOST_EXAMPLES = 3


class ExampleSettings(ConfigModel):
    """The exchanges that show a rule being kept, and where they go. A list of exchanges is a short form."""

    exchanges: Annotated[tuple[Exchange, ...], Field(min_length=1, max_length=MOST_EXAMPLES), OneOrMore]
    """Up to three pairs of a user's message and a reply that keeps the rule."""
    at: Annotated[Literal["start", "end"], AnyCase] = "start"
    """`start` opens the chat with them, and `end` puts them just before the last user message."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"exchanges": value} if isinstance(value, list) else value


class Examples(Fix[ExampleSettings]):
    """Adds few-shot examples as earlier turns of the chat, since a model copies the replies in its history."""

    form = ExampleSettings
    family = "examples"
    priority: ClassVar[Mapping[str, int]] = {"distance": 5, "crowding": 5}

    def edit(self, draft: PromptDraft) -> None:
        added = draft.examples_at_start if self.value.at == "start" else draft.examples_at_end
        added.extend(exchange for exchange in self.value.exchanges if exchange not in added)

    def describe(self) -> str:
        count = len(self.value.exchanges)
        where = "at the start of the chat" if self.value.at == "start" else "before the last user message"
        return f"add {count} example {'exchange' if count == 1 else 'exchanges'} {where}"

    @classmethod
    def propose(cls, hints: SearchHints) -> Iterator[Proposal]:
        for name, exchanges in hints.examples.items():
            data = [exchange.as_data() for exchange in exchanges]
            if hints.has_history:
                yield f"{name} at the start", {"examples": {"exchanges": data, "at": "start"}}
                yield f"{name} at the end", {"examples": {"exchanges": data, "at": "end"}}
            else:  # With one user message, the two places are the same. In a longer chat the start stays cached.
                yield name, {"examples": {"exchanges": data, "at": "start"}}

    @classmethod
    def redacted(cls, data: Any, placeholder: str) -> Any:
        return data | {"exchanges": [dict.fromkeys(exchange, placeholder) for exchange in data["exchanges"]]}

    @property
    def keeps_cache(self) -> bool:
        return self.value.at == "start"
