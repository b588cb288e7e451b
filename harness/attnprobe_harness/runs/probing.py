"""The planner of `probe`: it teacher-forces a run's stored replies, and stores the attention behind them.

A logged reply comes from a user's conversation logs, and not from a model that attnprobe ran. A shard is one process's
share of a run.
"""

from collections.abc import Generator, Iterator, Mapping
from operator import attrgetter

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.chat import ChatPrompter, adapt_to_template, escape_json, sanitize_message
from attnprobe_harness.prompts.prompt import LoggedReply
from attnprobe_harness.prompts.reasoning_state import without_state
from attnprobe_harness.prompts.system_prompt import SystemPrompt
from attnprobe_harness.runs.executor import Batch, TeacherForcedBatch
from attnprobe_harness.runs.model_compatibility import describe_rerun
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.store.folder import RunFolder
from attnprobe_harness.store.meta import ProbeMeta, RunMeta
from attnprobe_harness.store.probes import (
    add_probe,
    add_probe_measures,
    probe_sample_cases,
    probeable_replies,
    probed_replies,
)
from attnprobe_harness.store.replies import StoredReply, packed_detail, read_logged
from attnprobe_harness.store.requests import longest_prompt, teacher_forcing_request, teacher_forcing_requests
from attnprobe_harness.store.shards import WHOLE_RUN, Shard
from attnprobe_harness.trials.probe_sample import StoredCase

# These warnings say why a logged reply was not probed.
TOO_LONG = "Some logged replies lie past the probing model's window. They have no attention, so late turns may lack it."
NO_SPAN = "Some prompts do not hold the words of their rule, so there is no attention on it to measure."

SHORT_PROMPT_TOKENS = 100  # This stands in for the length of a trial with no filler, or at a turn.


class LoggedRequests:
    """Builds the requests that teacher-force logged replies, each after its own history, on the probing model."""

    def __init__(self, run: RunFolder, cases: Mapping[StoredReply, StoredCase], target: Target) -> None:
        """Take each reply with the case that it answers. Those of one conversation should be neighbours."""
        # These replies cannot be probed, each for that reason.
        self.skipped: list[tuple[StoredReply, str]] = []
        self._run = run
        self._cases = cases
        self._target = target
        self._rules = {rule.id: rule for rule in run.description().suite.rules}
        self._conversation_key = ""

    def __iter__(self) -> Iterator[Request]:
        for reply, case in self._cases.items():
            key, index = packed_detail(self._run, reply.measurement_id)["logged"]
            request_or_reason = self._request(reply, case, read_logged(self._run, key, index))
            if isinstance(request_or_reason, Request):
                yield request_or_reason
            else:
                self.skipped.append((reply, request_or_reason))

    def _start_conversation(self, logged: LoggedReply) -> None:
        """Prepare the tokenizer and the messages that all the replies of one conversation share."""
        conversation = logged.conversation
        tokenizer = self._target.tokenizer.with_tools(escape_json(self._target.tokenizer, conversation.tools))
        self._conversation_key = logged.key
        self._prompter = ChatPrompter(tokenizer)
        self._messages = [
            without_state(sanitize_message(tokenizer, message)) for message in conversation.messages
        ]
        self._first_index_past_window = len(conversation.messages)

    def _request(self, stored: StoredReply, case: StoredCase, logged: LoggedReply) -> Request | str:
        """Return the request that teacher-forces one logged reply, or the reason why there is none."""
        if logged.key != self._conversation_key:
            self._start_conversation(logged)
        if logged.index >= self._first_index_past_window:
            return TOO_LONG
        tokenizer = self._prompter.tokenizer
        system = SystemPrompt.of(logged.conversation.system, self._rules[case.rule_id]).filled_in(
            "", tokenizer
        )
        (prompt,) = self._prompter.prompts(system, [self._messages[: logged.index]], ends_with_question=False)
        reply = self._messages[logged.index]
        templated_reply = tokenizer.as_written(prompt.messages, adapt_to_template(tokenizer, [reply])[0])
        forced_tokens = tuple(tokenizer.encode(templated_reply or reply["content"]).ids.tolist())
        if len(prompt) + len(forced_tokens) > self._target.window:
            self._first_index_past_window = logged.index
            return TOO_LONG
        if prompt.position is None:
            return NO_SPAN
        label = f"{case.rule_id} at turn {case.turn_and_step[0]} of {logged.conversation.id}"
        return teacher_forcing_request(stored.measurement_id, prompt, forced_tokens, label)


class ProbePlanner:
    """Probes a sample of the trials in `source`, and writes their attention to `run`.

    The two folders differ only for a shard of a merged run.
    """

    def __init__(
        self, source: RunFolder, run: RunFolder, target: Target, size: int | None, shard: Shard = WHOLE_RUN
    ) -> None:
        """Plan to probe `size` trials with `target`, or all of them if `size` is None."""
        self._source = source
        self._run = run
        self._target = target
        self._size = size
        self._shard = shard

    def batches(self, progress: Progress) -> Generator[Batch]:
        """Yield one batch for the sampled replies that this model has not probed, and store each one's attention."""
        run = self._run
        target = self._target
        config_hash = target.fingerprint
        meta = self._source.description()
        description = ProbeMeta(**describe_rerun(meta, target), recipe=config_hash, sample=self._size)
        if meta.entry.logged and meta.probe and meta.probe["recipe"] == config_hash:
            description["cautions"] = meta.probe["cautions"]  # They name the replies that it skipped before.
        sampled = self._sampled_replies(meta)
        done = probed_replies(run, config_hash)
        pending = {
            reply: case for reply, case in sampled.items() if (reply.measurement_id, reply.hash) not in done
        }
        self._make_room(meta, longest_prompt(self._source, pending))
        if not meta.probe:  # The run then shows what is pending, even if the model never loads.
            with run.transaction():
                run.set_meta(probe=description)
        progress.begin("probed", len(sampled) - len(pending), len(pending), sum(map(_work, pending.values())))
        by_id = {reply.measurement_id: reply for reply in pending}

        def record(forced: Reply) -> None:
            reply = by_id[forced.request.id]
            with run.transaction():
                # Attention that the sweep recorded itself stands, so that a cell never mixes two engines.
                add_probe(run, config_hash, reply, forced, with_attention=not meta.entry.can("measure"))
                run.set_meta(probe=description)  # An earlier probe stands until this one has a result.
            progress.advance(_work(pending[reply]))

        logged = LoggedRequests(self._source, pending, target)
        requests: Iterator[Request] = (
            iter(logged)
            if meta.entry.logged
            else teacher_forcing_requests(self._source, pending, target.tokenizer)
        )
        yield TeacherForcedBatch(target, requests, record)
        self._record_skipped(logged.skipped, description)

    def _record_skipped(self, skipped: list[tuple[StoredReply, str]], description: ProbeMeta) -> None:
        """Mark the replies that cannot be probed as done, and store the probe's description with the reasons."""
        with self._run.transaction():
            for reply, reason in skipped:
                add_probe_measures(self._run, description["recipe"], reply, {})
                if reason not in description["cautions"]:
                    description["cautions"].append(reason)
            self._run.set_meta(probe=description)

    def _sampled_replies(self, meta: RunMeta) -> dict[StoredReply, StoredCase]:
        """Return this shard's share of the replies to probe, each with a case that it answers."""
        replies = probeable_replies(self._source)
        if not meta.shard and not replies:
            raise InputError(
                f"{self._source.path} has no trial to probe: none has a reply, or the server counted other tokens "
                "than the entry's tokenizer."
            )
        cases = probe_sample_cases(self._source, self._size, replies)
        sampled: dict[StoredReply, StoredCase] = {}
        for case in self._shard.share(cases, attrgetter("prefix_group"), _work):
            if case.case_id in replies:
                sampled.setdefault(replies[case.case_id], case)
        return sampled

    def _make_room(self, meta: RunMeta, longest: int) -> None:
        """Refuse a prompt of `longest` tokens if it cannot fit, and otherwise tell the model's loader of it."""
        target = self._target
        if longest > target.window:
            raise InputError(
                f"The run has prompts of {longest:,} tokens, past the window of {target.name} ({target.window:,})."
            )
        if not meta.lengths and longest:
            target.reserve_context(longest + meta.max_tokens)


def _work(case: StoredCase) -> int:
    """Return roughly how many tokens it takes to probe the case."""
    return case.cell.length or SHORT_PROMPT_TOKENS
