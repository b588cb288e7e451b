"""The interface that every kind of fix implements, and the draft of a prompt that it edits.

A fix is a change that helps a model obey a rule in long prompts. `attnprobe fix` searches for one for each lost rule
(one that the model stops obeying), and a candidate is one fix that it tries.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

if TYPE_CHECKING:
    from attnprobe_harness.fixes.kinds.steer import SteerSettings

Value = TypeVar("Value")
Proposal = tuple[str, dict[str, Any]]  # This is a candidate's name, and its keys as a suite would have them.


@dataclass(slots=True)
class PromptDraft:
    """The parts of one prompt that a fix may change.

    A conversation has one system prompt, so only `before_question` may depend on `tokens` and `turn`.
    """

    system: str
    wordings: dict[str, str]  # These are the current words of each rule in the prompt, by the rule's id.
    tokens: int = 0  # This is the length of the prompt without any fix.
    turn: int = 1
    rules_first: list[str] = field(default_factory=list)  # These rules open the system message.
    rules_last: list[str] = field(default_factory=list)  # These rules close it, after any filler.
    before_question: list[str] = field(default_factory=list)  # These texts precede the user's last message.
    steering: "dict[str, SteerSettings]" = field(default_factory=dict)  # The keys are rule ids.

    def system_message(self, context: str = "") -> str:
        """Return the whole system message. `context` is any long text that follows the system prompt in it."""
        first = [self.wordings[rule_id] for rule_id in self.rules_first]
        last = [self.wordings[rule_id] for rule_id in self.rules_last]
        return "\n\n".join(filter(None, [*first, self.system.strip(), context, *last]))


@dataclass(frozen=True, slots=True)
class SearchHints:
    """What `attnprobe fix` knows about a lost rule when it asks each kind for candidates."""

    wording: str
    is_quote: bool  # It is true if the rule stands inside the system prompt's own text.
    holds_to_turn: int | None = None  # The rule is obeyed up to this turn, if that is known.
    holds_to_tokens: int | None = None  # The rule is obeyed up to this prompt length, if that is known.
    rewordings: Sequence[str] = ()  # The user has approved these.
    may_steer: bool = False  # If true, candidates may change the model's attention.
    best_bias: float | None = None  # This bias on the rule's attention scores did best in `explain`.
    top_heads: Sequence[Sequence[int]] | None = None  # These layers and heads attend to the rule most.


@dataclass(frozen=True)
class Fix(ABC, Generic[Value]):
    """One change that helps a model keep a rule. Each kind of change is a subclass, named in `FIXES`."""

    value: Value  # This is what the suite gives after the kind's key.
    rule_id: str

    form: ClassVar[Any]  # This is the type that `value` is validated as.
    family: ClassVar[str]  # This is a candidate's `kind` in fix.json.
    needs_a_rule: ClassVar[bool] = True  # If false, it acts on the whole prompt, before the rules' own fixes.
    keeps_cache: ClassVar[bool] = True  # If true, a provider's prompt cache still covers the earlier turns.
    needs_weights: ClassVar[bool] = False  # If true, no server or API can apply it.
    is_text: ClassVar[bool] = False  # If true, `report --no-text` leaves `value` out.
    # The search tries lower numbers first. The keys are the causes of a loss that `explain` finds: the rule is far
    # from the question, or other text takes the attention.
    priority: ClassVar[Mapping[str, int]] = {"distance": 9, "crowding": 9}

    @abstractmethod
    def edit(self, draft: PromptDraft) -> None:
        """Make the change in the draft."""

    @abstractmethod
    def describe(self) -> str:
        """Return what the user is to do, as a phrase such as "reword the rule"."""

    @classmethod
    def propose(cls, hints: SearchHints) -> Iterator[Proposal]:
        """Yield the candidates of this kind that `attnprobe fix` should try on a lost rule."""
        return iter(())

    @classmethod
    def short_form(cls, data: Any) -> Any:
        """Return a stored value as a person would write it in a suite file."""
        return data

    @property
    def depends_on_length(self) -> bool:
        """Return whether `edit` reads `draft.tokens`, which takes an extra tokenization in a conversation."""
        return False

    def require_context(self, has_conversations: bool) -> None:
        """Raise ValueError if the fix makes no sense with the suite's filler or conversations."""
