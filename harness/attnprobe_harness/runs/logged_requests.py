"""Renders logged replies, and the history before each, for a model that is to follow them."""

from collections.abc import Iterator, Mapping

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.prompts.chat import ChatPrompter, SystemPrompt
from attnprobe_harness.prompts.history import as_text, defused, for_template
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.store.conversations import read_logged
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.replies import StoredReply, packed_detail
from attnprobe_harness.trials.probe_sample import StoredCase

TOO_LONG = "Some logged replies lie past the probing model's window. They have no attention, so late turns may lack it."
NO_SPAN = "Some prompts do not hold the words of their rule, so there is no attention on it to measure."


class LoggedRequests:
    def __init__(self, run: RunFolder, slots: Mapping[StoredReply, StoredCase], target: Target) -> None:
        self._run, self._slots, self._target = run, slots, target
        self._rules = {rule.id: rule for rule in run.description().suite.rules}
        self.skipped: list[tuple[StoredReply, str]] = []  # each with the cause
        self._key = ""

    def __iter__(self) -> Iterator[Request]:
        for reply, slot in self._slots.items():
            logged = read_logged(self._run, *packed_detail(self._run, reply.measurement_id)["logged"])
            if isinstance(request := self._request(reply, slot, logged), Request):
                yield request
            else:
                self.skipped.append((reply, request))

    def _request(self, stored: StoredReply, slot: StoredCase, logged: LoggedReply) -> Request | str:
        chat = logged.conversation
        if logged.key != self._key:
            tokenizer = self._target.tokenizer.with_tools(defused(self._target.tokenizer, chat.tools))
            self._key, self._prompter, self._too_long = (
                logged.key,
                ChatPrompter(tokenizer),
                len(chat.messages),
            )
            self._messages = [as_text(tokenizer, message) for message in chat.messages]
        if logged.index >= self._too_long:
            return TOO_LONG
        tokenizer, reply = self._prompter.tokenizer, self._messages[logged.index]
        system = SystemPrompt.of(chat.system, self._rules[slot.rule_id]).filled_in("", tokenizer)
        (prompt,) = self._prompter.prompts(system, [self._messages[: logged.index]], asked=False)
        written = tokenizer.as_written(prompt.messages, for_template(tokenizer, [reply])[0])
        given = tuple(tokenizer.encode(written or reply["content"]).ids.tolist())
        if len(prompt) + len(given) > self._target.window:
            self._too_long = logged.index
            return TOO_LONG
        if prompt.position is None:
            return NO_SPAN
        label = f"{slot.rule_id} at turn {slot.point[0]} of {chat.id}"
        return Request(
            stored.measurement_id, prompt, max(len(given), 1), Sampling(), label=label, forced_tokens=given
        )
