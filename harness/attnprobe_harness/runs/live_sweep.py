"""Runs a sweep's cases on live conversations. Many advance together, by one reply in each batch.

A resumed run needs no state of its own. It plays each conversation again from its first turn, and finds the replies
in the store for as far as it had come.
"""

import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import filterfalse

from attnprobe_harness.backends.protocol import Reply, Request
from attnprobe_harness.contexts.live.dialogue import Ask, Dialogue
from attnprobe_harness.contexts.live.source import LiveContexts
from attnprobe_harness.contexts.live.thread import LiveContext, OwnReply
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.hashing import digest
from attnprobe_harness.runs.executor import Batch
from attnprobe_harness.runs.guarded_jobs import trial_job
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.no_answer import NoAnswerGuard
from attnprobe_harness.runs.plan import Plan
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.scoring.score import Scorer
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.function_results import remembered
from attnprobe_harness.store.replies import StoredReply, packed_detail
from attnprobe_harness.store.trials import add_trial, change_cases
from attnprobe_harness.trials.arms import HISTORY
from attnprobe_harness.trials.case import Case

# More would leave a conversation waiting for so long between its turns that a provider's prompt cache expires.
MAX_OPEN_DIALOGUES = 64

Place = tuple[str, str, str]  # `_place` describes the three items.


class _WithinWindow(JobBatch):
    """A batch that sends no prompt which has outgrown the model's window, and stores that it has."""

    def requests(self) -> Iterator[Request]:
        window = self.target.window
        for request in super().requests():
            if len(request.prompt) + request.max_tokens <= window:
                yield request
            else:
                error = f"The conversation and max_tokens have outgrown the window of {window:,} tokens."
                self.receive(Reply(request, "", "context_overflow", latency_s=0, error=error), cost=None)


class LiveSweep:
    """Holds the conversations that some planned cases need, and stores each trial as it ends."""

    def __init__(
        self, plan: Plan, source: LiveContexts, scorer: Scorer, run: RunFolder, guard: NoAnswerGuard
    ) -> None:
        self._plan = plan
        self._source = source
        self._scorer = scorer
        self._run = run
        self._guard = guard
        self._reader = ReplyReader(plan.target.entry, plan.suite)
        self._progress = Progress()
        self._work_left: dict[str, int] = {}  # This has each planned case that has no trial yet, by its id.
        # Each round of an adaptive sweep starts its conversations anew. With these it passes through the turns that it
        # has played, and builds none of their prompts again. The keys are those of `_place`.
        self._led_to: dict[Place, OwnReply] = {}
        self._kept_as_history: set[Place] = set()

    def restore(self, cases: list[Case]) -> list[list[Case]]:
        """Give the cases the trials that the stored replies allow. Return the groups that need new replies."""
        self._work_left = {case.id: case.context.length for case in cases}
        groups = self._source.group_by_dialogue(cases)
        return [group for group in groups if not self._play_from_store(self._start(group))]

    def batches(self, cases: list[Case], progress: Progress) -> Iterator[Batch]:
        """Yield the batches that take the cases' conversations to their ends."""
        self._progress = Progress()
        # All that is stored comes first, so that a run which stops early has lost no trial that it had.
        waiting = deque(self.restore(cases))
        left = self._work_left
        progress.begin("trials", len(cases) - len(left), len(left), sum(left.values()))
        self._progress = progress
        dialogues: list[Dialogue] = []
        while dialogues := self._with_more(dialogues, waiting):
            advancing = self._that_fit_the_cache(dialogues)
            if any(dialogue.has_asks for dialogue in advancing):
                batch = self._reply_batch(advancing)
                yield batch
                progress.generated += batch.generated
            else:  # The user's turns are taken together, since a local model must be loaded for them.
                yield self._user_batch(advancing)

    def _start(self, cases: list[Case]) -> Dialogue:
        dialogue = self._source.dialogue(cases, partial(remembered, self._run))
        with self._run.transaction():
            self._store_case_changes(dialogue)
        return dialogue

    def _play_from_store(self, dialogue: Dialogue) -> bool:
        """Play a conversation as far as its replies are stored, and return whether they all are."""
        is_complete = True
        while not dialogue.is_finished:
            batch = self._reply_batch([dialogue]) if dialogue.has_asks else self._user_batch([dialogue])
            is_complete &= not list(batch.requests())
            if batch.stop_cause:
                raise batch.stop_cause
        return is_complete

    def _with_more(self, dialogues: list[Dialogue], waiting: deque[list[Case]]) -> list[Dialogue]:
        """Return the unfinished dialogues, and new ones for as long as there is room for their caches."""
        dialogues = [dialogue for dialogue in dialogues if not dialogue.is_finished]
        most = max(MAX_OPEN_DIALOGUES, 2 * self._plan.target.entry.concurrency)
        while (
            waiting and len(dialogues) < most and len(self._that_fit_the_cache(dialogues)) == len(dialogues)
        ):
            dialogues.append(self._start(waiting.popleft()))
        return dialogues

    def _that_fit_the_cache(self, dialogues: list[Dialogue]) -> list[Dialogue]:
        """Return the first dialogues, as many as the backend can keep cached together, and at least one."""
        room = self._plan.target.backend.cache_tokens
        for count, dialogue in enumerate(dialogues):
            room -= dialogue.expected_tokens + self._plan.settings.max_tokens
            if room < 0:
                return dialogues[: max(count, 1)]
        return dialogues

    def _reply_batch(self, dialogues: list[Dialogue]) -> JobBatch:
        """Return the batch of all that the dialogues need from the model under test now."""
        asks = [(dialogue, dialogue.take_asks()) for dialogue in dialogues]

        def job_groups() -> Iterator[list[Job]]:
            for dialogue, its_asks in asks:
                yield from self._job_groups(dialogue, its_asks, lambda error: batch.stop(error))

        batch: JobBatch = _WithinWindow(self._run, self._plan.target, self._reader, job_groups())
        return batch

    def _job_groups(
        self, dialogue: Dialogue, asks: list[Ask], stop: Callable[[Exception], None]
    ) -> Iterable[list[Job]]:
        """Return the jobs of one dialogue's asks, grouped by the reply that they share."""
        asks = self._after_known_replies(dialogue, asks)
        built = build_requests(self._source, self._plan.settings, [ask.case for ask in asks])
        requests = {id(case): request for case, request in built}
        groups: dict[str | None, list[Job]] = defaultdict(list)
        continuations: dict[str | None, list[Ask]] = defaultdict(list)

        def record(ask: Ask, reply_key: str | None, reply: StoredReply) -> list[Job]:
            # What follows from a reply is stored with its first trial, so that a killed run shows it as missing.
            for continued in continuations.pop(reply_key, ()):
                if continued.then and (own_reply := self._own_reply(continued.case, reply)):
                    continued.then(own_reply)
                    if continued.leads and self._plan.adaptive:
                        self._led_to[_place(continued.case)] = own_reply
            self._store_case_changes(dialogue)
            if not ask.leads:
                add_trial(self._run, self._scorer, ask.case, reply)
                self._count_as_done(ask.case.id)
                if ask.case.arm == HISTORY and reply.answered and self._plan.adaptive:
                    self._kept_as_history.add(_place(ask.case))
            if cause := self._guard.reason_to_stop(reply):
                stop(cause)
            return []

        for ask in asks:
            request = requests[id(ask.case)]
            if ask.leads:
                request = replace(request, conversation=dialogue.key)
            on_reply = partial(record, ask, request.reply_key)
            job = trial_job(self._plan, ask.case, request, on_reply)
            groups[job.request.reply_key].append(job)
            continuations[request.reply_key].append(ask)
        return groups.values()

    def _after_known_replies(self, dialogue: Dialogue, asks: list[Ask]) -> list[Ask]:
        """Go on from the replies that an earlier round has had, and return the asks that are left."""
        if not self._led_to:
            return asks
        left = []
        for ask in asks:
            if ask.leads and ask.then and (own_reply := self._led_to.get(_place(ask.case))):
                with self._run.transaction():
                    ask.then(own_reply)
                    self._store_case_changes(dialogue)
            elif ask.leads or not self._is_kept_as_history(ask.case):
                left.append(ask)
        return left

    def _is_kept_as_history(self, case: Case) -> bool:
        return case.arm == HISTORY and bool(self._kept_as_history) and _place(case) in self._kept_as_history

    def _own_reply(self, case: Case, reply: StoredReply) -> OwnReply | None:
        """Return a stored reply as it goes into the history, or None if it holds nothing to go on from."""
        assert isinstance(case.context, LiveContext)
        if reply.retries and reply.retries.stand_in:
            return OwnReply(reply.retries.stand_in)
        calls = json.loads(reply.tool_calls or "[]")
        is_offered_tools = bool(case.context.thread.chat.conversation.tools)
        if reply.finish == "unparsed" or (calls and not is_offered_tools):
            # An application shows a call that it cannot run as the text that it is.
            text = packed_detail(self._run, reply.measurement_id)["raw_reply"].strip()
            return OwnReply(text, has_unreadable_call=True) if text else None
        if not reply.answered:
            return None
        state = None
        if self._plan.target.entry.served:
            state = self._reader.reasoning_state(packed_detail(self._run, reply.measurement_id))
        return OwnReply(reply.response or "", calls, reply.finish == "length", reasoning_state=state)

    def _user_batch(self, dialogues: list[Dialogue]) -> JobBatch:
        """Return the batch in which the simulated user writes to each dialogue that waits for it."""
        user = self._source.user
        assert user is not None

        def go_on(dialogue: Dialogue, reply: StoredReply) -> list[Job]:
            if reply.answered and reply.response:
                dialogue.add_user_message(reply.response)
                self._store_case_changes(dialogue)
            return []

        requests = [(dialogue, dialogue.take_user_request()) for dialogue in dialogues]
        groups = [[Job(request, partial(go_on, dialogue))] for dialogue, request in requests if request]
        return JobBatch(self._run, user, ReplyReader(user.entry), groups)

    def _store_case_changes(self, dialogue: Dialogue) -> None:
        new_cases, dropped_ids = dialogue.take_case_changes()
        change_cases(self._run, filterfalse(self._is_kept_as_history, new_cases), dropped_ids)
        for case_id in dropped_ids:
            self._count_as_done(case_id)

    def _count_as_done(self, case_id: str) -> None:
        if case_id in self._work_left:
            self._progress.advance(self._work_left.pop(case_id))


def _place(case: Case) -> Place:
    """Return what identifies a conversation's own reply: its case's id, its config hash, and the messages so far."""
    context = case.context
    assert isinstance(context, LiveContext) and context.point is not None
    return case.id, context.config_hash, digest(context.thread.messages[: context.point.stop])
