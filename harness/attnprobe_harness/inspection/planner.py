"""Measures the attention on quoted parts of a user's own chat."""

import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.errors import InputError
from attnprobe_harness.inspection.prompt import for_the_model, mark_of, quoted_prompt
from attnprobe_harness.inspection.result import AtTurn, Inspection, inspection_of
from attnprobe_harness.logs.arranging import turns_in
from attnprobe_harness.logs.conversation import Conversation
from attnprobe_harness.prompts.history import defused
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.runs.executor import Batch, TeacherForcedBatch
from attnprobe_harness.runs.progress import Progress

MAX_QUOTES = 50


class InspectPlanner:
    """Measures attention where the chat's last reply starts, and with `all_turns` where each earlier one does."""

    def __init__(self, target: Target, chat: Conversation, quotes: Sequence[str], all_turns: bool) -> None:
        if len(quotes) > MAX_QUOTES:
            raise InputError(f"There are {len(quotes)} spans, over the limit of {MAX_QUOTES}.")
        applied = target.entry.chat_template_kwargs
        if differing := [key for key, value in (chat.variables or {}).items() if applied.get(key) != value]:
            raise InputError(
                f"The chat sets {differing[0]} in its chat_template_kwargs, and the entry of {target.name} does not "
                "agree, so another prompt would be measured. Give the entry the same chat_template_kwargs."
            )
        self._target = target
        self._chat = chat
        self._quotes = quotes
        self._all_turns = all_turns
        self._places = _reply_places(chat, all_turns)
        self._found: dict[int, Inspection] = {}  # The keys are the indices of the replies' messages.

    def batches(self, progress: Progress) -> Generator[Batch]:
        target, stops = self._target, [stop for _, stop in self._places]
        tokenizer = target.tokenizer.with_tools(defused(target.tokenizer, self._chat.tools))
        opening = for_the_model(tokenizer, self._chat, stops[0])
        where = "the first reply" if self._all_turns else "the reply"
        marks = [mark_of(tokenizer.escape_special_tokens(quote), opening, where) for quote in self._quotes]

        def prompt(stop: int) -> Prompt:
            return quoted_prompt(tokenizer, for_the_model(tokenizer, self._chat, stop), marks, target.window)

        prompt(stops[-1])  # The longest prompt is refused, if it must be, before the model loads.
        requests = (Request(str(stop), prompt(stop), 1, Sampling(), forced_tokens=()) for stop in stops)
        yield TeacherForcedBatch(target, requests, self._record)

    def inspection(self) -> Inspection:
        """Return what was measured, once the executor has run the planner."""
        _, last_stop = self._places[-1]
        by_turn = [AtTurn.of(turn, self._found[stop]) for turn, stop in self._places if self._all_turns]
        return replace(self._found[last_stop], by_turn=by_turn)

    def _record(self, reply: Reply) -> None:
        assert reply.attention is not None
        version, dtype = self._target.version, self._target.provenance["dtype"]
        found = inspection_of(reply.request.prompt, reply.attention, self._quotes, version, dtype)
        self._found[int(reply.request.id)] = found


def _reply_places(chat: Conversation, all_turns: bool) -> list[tuple[int, int]]:
    """Each one's turn, and the index of its message."""
    places = [(turn, at) for turn, at, message in chat.turns() if message["role"] == "assistant" and turn]
    if not places or chat.messages[-1]["role"] != "assistant":
        places.append((turns_in(chat.messages), len(chat.messages)))
    elif not all_turns:
        warnings.warn("The chat ends with a reply, so attention is measured where that starts.", stacklevel=2)
    return places if all_turns else places[-1:]


def left_out(chat: Conversation, target: Target) -> Iterator[str]:
    """Names the parts of a request that the measured prompt lacks."""
    if chat.tools and not target.tokenizer.traits.shows_tools:
        yield f"The chat template of {target.name} ignores tools, so they are not in the prompt."
    if any("tool_calls" in message for message in chat.messages) and not target.tokenizer.traits.shows_calls:
        yield f"The chat template of {target.name} ignores tool_calls, so they are not in the prompt."
