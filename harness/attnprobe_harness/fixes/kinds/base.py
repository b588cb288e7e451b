"""The interface that every kind of fix implements, and the draft of a prompt that it edits.

A fix is a change that helps a model obey a rule in long prompts. `attnprobe fix` searches for one for each lost rule
(one that the model stops obeying), and a candidate is one fix that it tries.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from attnprobe_harness.logs.conversation import Message
from attnprobe_harness.parsing.base import ConfigModel, Text

if TYPE_CHECKING:
    from attnprobe_harness.fixes.kinds.retry import RetrySettings
    from attnprobe_harness.fixes.kinds.steer import SteerSettings

Value = TypeVar("Value")
Proposal = tuple[str, dict[str, Any]]  # This is a candidate's name, and its keys as a suite would have them.


class Exchange(ConfigModel):
    """An example: a user's message, and the reply to it."""

    user: Text
    """What the user says."""
    assistant: Text
    """A reply that keeps the rule, or that holds back where the rule does not apply."""


def example_messages(exchanges: Sequence[Exchange]) -> list[Message]:
    """Return the exchanges as messages of a chat."""
    return [{"role": role, "content": text} for exchange in exchanges for role, text in exchange]


@dataclass(slots=True)
class PromptDraft:
    """The parts of one request that a fix may change.

    A conversation has one system prompt, so only `before_question` may depend on `tokens` and `turn`.
    """

    system: str
    wordings: dict[str, str]  # These are the current words of each rule in the prompt, by the rule's id.
    tokens: int = 0  # This is the length of the prompt without any fix.
    turn: int = 1
    dropped: Collection[str] = ()  # Compaction has taken these rules out of the prompt.
    rules_first: list[str] = field(default_factory=list)  # These rules open the system message.
    rules_last: list[str] = field(default_factory=list)  # These rules close it, after any filler.
    before_question: list[str] = field(default_factory=list)  # These texts precede the user's last message.
    steering: "dict[str, SteerSettings]" = field(default_factory=dict)  # The keys are rule ids.
    examples_at_start: list[Exchange] = field(default_factory=list)  # These follow the system message.
    examples_at_end: list[Exchange] = field(default_factory=list)  # These precede the user's last message.
    prefills: dict[str, str] = field(default_factory=dict)  # The keys are rule ids.
    retries: "dict[str, RetrySettings]" = field(default_factory=dict)  # The keys are rule ids.

    def system_message(self, context: str = "") -> str:
        """Return the whole system message. `context` is any long text that follows the system prompt in it."""
        first = [self.wordings[rule_id] for rule_id in self.rules_first]
        last = [self.wordings[rule_id] for rule_id in self.rules_last]
        return "\n\n".join(filter(None, [*first, self.system.strip(), context, *last]))

    def with_examples(self, history: Sequence[Message], user_index: int) -> list[Message]:
        """Return the messages after the system message with the examples. The user's last is at `user_index`."""
        return [
            *example_messages(self.examples_at_start),
            *history[:user_index],
            *example_messages(self.examples_at_end),
            *history[user_index:],
        ]


@dataclass(frozen=True, slots=True)
class SearchHints:
    """What `attnprobe fix` knows about a lost rule when it asks each kind for candidates."""

    wording: str
    is_quote: bool  # It is true if the rule stands inside the system prompt's own text.
    holds_to_turn: int | None = None  # The rule is obeyed up to this turn, if that is known.
    holds_to_tokens: int | None = None  # The rule is obeyed up to this prompt length, if that is known.
    rewordings: Sequence[str] = ()  # The user has approved these.
    # By a name for the candidate, these are sets of exchanges that show the rule being kept.
    examples: Mapping[str, Sequence[Exchange]] = field(default_factory=dict)
    has_history: bool = False  # If true, other messages stand between the system message and the question.
    is_compacted: bool = False  # If true, the application shortens a long conversation.
    # If true, an application can tell by the rule's `when` and its check alone whether any reply keeps it.
    can_check_every_reply: bool = False
    opening: str | None = None  # Every reply must start with this, and the backend can be made to.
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
    acts_on_reply: ClassVar[bool] = False  # If true, it takes more than a change to the messages.
    needs_weights: ClassVar[bool] = False  # If true, no server or API can apply it.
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

    @classmethod
    def redacted(cls, data: Any, placeholder: str) -> Any:
        """Return a stored value with the placeholder for each text of a message, for `report --no-text`."""
        return placeholder if cls.form is Text else data

    @property
    def depends_on_length(self) -> bool:
        """Return whether `edit` reads `draft.tokens`, which takes an extra tokenization in a conversation."""
        return False

    @property
    def keeps_cache(self) -> bool:
        """Return whether a provider's prompt cache still covers a conversation's earlier turns."""
        return True

    @property
    def reads_whole_history(self) -> bool:
        """Return whether `edit` needs to know what a conversation was before it was compacted."""
        return False

    def require_context(self, has_conversations: bool) -> None:
        """Raise ValueError if the fix makes no sense with the suite's filler or conversations."""
