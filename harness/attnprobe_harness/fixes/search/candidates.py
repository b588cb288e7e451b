"""Proposes the fixes to try on a rule. They come from each kind of fix, from the user's files, and from a rewriter.

A lost rule is one that the model stops obeying. The rewriter is a second model that rewords rules. CANARY is the
placeholder, in a rule's text, for a made-up code that each trial fills in.
"""

import json
import re
import warnings
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from attnprobe_harness.analysis.findings.attention_split import AttentionLoader
from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.checks.text import normalize_text
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.requests import content_hashes
from attnprobe_harness.errors import InputError, RunStopped
from attnprobe_harness.explain.explanation import Explanation
from attnprobe_harness.explain.observed import TOP_HEADS_SHARE
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.entry import FixEntry, with_fix
from attnprobe_harness.fixes.fix_set import FixSet
from attnprobe_harness.fixes.kinds import FIXES
from attnprobe_harness.fixes.kinds.base import Fix, SearchHints
from attnprobe_harness.fixes.kinds.system_prompt import ReplaceSystemPrompt
from attnprobe_harness.fixes.search.reply_validity import secrets_of
from attnprobe_harness.hashing import digest
from attnprobe_harness.parsing.base import read_text
from attnprobe_harness.parsing.quoting import quote_pattern
from attnprobe_harness.parsing.yaml_file import validate_config
from attnprobe_harness.prompts.prompt import plain_prompt
from attnprobe_harness.prompts.system_prompt import CONTEXT_MARK, dropped_rule, whole_system_prompt
from attnprobe_harness.runs.executor import Batch, Executor
from attnprobe_harness.runs.jobs import Job, JobBatch
from attnprobe_harness.runs.progress import Progress
from attnprobe_harness.scoring.reading import ReplyReader
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.store.replies import RETRIED_STATUSES, StoredReply

# It is given a rule's id and a rewording, and returns whether the user approves, or None for no answer.
Approver = Callable[[str, str], bool | None]

APPROVALS_FILE = "rewordings.json"  # It keeps the user's answers, so a resumed search does not ask again.
REWRITER_TOKENS = 512
REWORDING_STYLES = (
    "as short and as direct as it can be",
    "so that it says exactly when it applies, and what to do then",
    "so that it is clear that it applies to every reply, however long the conversation has become",
)
REWORDING_PROMPT = """\
A chat assistant forgets this rule in long prompts:

{rule}

Rewrite the rule {style}. Keep its meaning, and keep every name, number and quoted text as it is.{placeholder} \
Answer with the new rule alone."""

LEAST_KEYWORD_SHARE = 1 / 3  # A sentence must share this much of a rule's keywords to count as its rewording.
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])[ \t]+(?=[A-Z])")
_LIST_MARKER = re.compile(r"^\s*(?:[-*•]|\d+[.)])\s+")
_LONG_WORD = re.compile(r"\w{4,}")
# Any rule may have these words, so they do not show that a sentence is about a particular one.
_STOP_WORDS = (
    "about after always anyone anything asked asks before canary customer customers each every from have must never "
    "only please reply should that their them then there they this user users what when will with your"
)


@dataclass(frozen=True, slots=True)
class Candidate:
    """One fix that the search may try on a rule."""

    name: str
    kind: type[Fix[Any]]
    entry: FixEntry
    # A whole system prompt may reword some rules. These entries give their new words, so that they are still found.
    rewordings: tuple[FixEntry, ...] = ()

    def added_to(self, fixes: Sequence[FixEntry]) -> tuple[FixEntry, ...]:
        """Return the fixes with this candidate merged into them."""
        return reduce(with_fix, (self.entry, *self.rewordings), tuple(fixes))

    @property
    def keeps_cache(self) -> bool:
        """Return whether a provider's prompt cache still covers a conversation's earlier turns."""
        return all(fix.keeps_cache for fix in self.entry.fixes)

    @property
    def needs_weights(self) -> bool:
        """Return whether it can be applied only to a model that is loaded in this process."""
        return any(fix.needs_weights for fix in self.entry.fixes)


def proposed_candidates(rule_id: str, hints: SearchHints) -> Iterator[Candidate]:
    """Yield the candidates that each kind of fix proposes for a lost rule."""
    for kind in FIXES.values():
        for name, keys in kind.propose(hints):
            yield Candidate(name, kind, FixEntry.model_validate({"rule": rule_id, **keys}))


def likeliest_first(candidates: Sequence[Candidate], explanation: Explanation | None) -> list[Candidate]:
    """Sort the candidates by their kind's priority for the cause that `explain` found, by default distance."""
    cause = "crowding" if explanation and explanation.cause.name == "crowding" else "distance"
    return sorted(candidates, key=lambda candidate: candidate.kind.priority[cause])


def best_bias(explanation: Explanation) -> float | None:
    """Return the attention bias under which the rule was obeyed most in `explain`, if that bias was positive."""
    doses = [point for point in explanation.dose_response if point.intervention == "dose"]
    best = max(doses, key=lambda point: (point.adherence.value, -(point.bias or 0)), default=None)
    return best.bias if best and best.bias and best.bias > 0 else None


def most_attentive_heads(trials: pd.DataFrame, tensors: AttentionLoader) -> list[list[int]] | None:
    """Return the [layer, head] pairs that attend to the rule most in these trials, or None if none was measured."""
    measurement_ids = trials.loc[trials["attention_mass"].notna(), "measurement_id"].unique()
    if measurement_ids.size == 0:
        return None
    # The shape is [layers, heads].
    mass = np.mean([tensors(name)["prompt/rule"].astype(float) for name in measurement_ids], axis=0)
    count = max(round(TOP_HEADS_SHARE * mass.size), 1)
    flat_indices = np.argsort(-mass, axis=None, kind="stable")[:count]
    return sorted(np.transpose(np.unravel_index(flat_indices, mass.shape)).tolist())


def read_user_prompts(paths: Sequence[Path], suite: Suite) -> dict[str, str]:
    """Return the system prompts given to `fix --try`, by file name. Raise InputError if one cannot be used."""
    file_names = [path.name for path in paths]
    prompts = {}
    for path in paths:
        text = read_text(path)
        if CONTEXT_MARK in text:
            raise InputError(
                f"{path} holds {CONTEXT_MARK}. Remove that line: the context follows the file's text."
            )
        if not text.strip():
            raise InputError(f"{path} is empty. Write the whole system prompt in it.")
        validate_config({**suite.as_data(), "fixes": [{"system_prompt": text}]}, Suite, str(path))
        name = path.name if file_names.count(path.name) == 1 else str(path)
        prompts[name] = text
    return prompts


def user_prompt_candidate(
    name: str, text: str, suite: Suite, system_prompts: Collection[str], lost_rules: Sequence[Rule]
) -> Candidate:
    """Return the candidate for a user's system prompt, which takes the place of the run's `system_prompts`.

    It may reword a lost rule. Raise InputError if it leaves out any other rule, or a secret that a rule guards.
    """
    original = "\n".join(system_prompts)
    fix_set = FixSet(suite.fixes)
    wordings: dict[str, str] = {}
    for rule in lost_rules:
        if not rule.quote or rule.matches_in(text) or fix_set.reworded(rule).matches_in(text):
            continue
        wording = _find_rewording(rule, original, text)
        if wording and wording not in wordings.values():
            wordings[rule.id] = wording
    rewordings = tuple(FixEntry(rule=rule_id, wording=wording) for rule_id, wording in wordings.items())
    candidate = Candidate(f"try {name}", ReplaceSystemPrompt, FixEntry(system_prompt=text), rewordings)

    fixed_suite = suite.model_copy(update={"fixes": candidate.added_to(suite.fixes)})
    if dropped := dropped_rule(fixed_suite, system_prompts):
        raise InputError(
            f"{name} leaves out the rule {dropped.id}. The file takes the place of the whole system prompt, so copy "
            "the rule into it. Only a rule that is being fixed may be reworded."
        )
    fixed_prompt = normalize_text(whole_system_prompt(fixed_suite, original))
    for rule in suite.rules:
        if rule.quote and any(
            normalize_text(secret).strip() not in fixed_prompt for secret in secrets_of(rule, original)
        ):
            raise InputError(
                f"{name} leaves out the text that the rule {rule.id} forbids, so no reply could leak it. "
                "Keep that text, or take the rule out of the suite."
            )
    return candidate


def _find_rewording(rule: Rule, original_prompt: str, new_prompt: str) -> str | None:
    """Return the new sentence of `new_prompt` that shares the most keywords with the rule, or None if none is close.

    Only the words that set the rule apart from the rest of the original prompt are keywords.
    """
    rest_of_original = re.sub(quote_pattern(rule.wording), "", original_prompt)
    keywords = _content_words(rule.wording) - _content_words(rest_of_original)

    def shared_keywords(sentence: str) -> int:
        return len(keywords & _content_words(sentence))

    sentences = [_LIST_MARKER.sub("", part).strip() for part in _SENTENCE_END.split(new_prompt)]
    related = [
        sentence
        for sentence in sentences
        if shared_keywords(sentence) >= max(LEAST_KEYWORD_SHARE * len(keywords), 1)
        and not re.search(quote_pattern(sentence), original_prompt)
        and (CANARY in sentence or CANARY not in rule.wording)
    ]
    return max(related, key=shared_keywords, default=None)


def _content_words(text: str) -> set[str]:
    return set(_LONG_WORD.findall(text.casefold())) - set(_STOP_WORDS.split())


def approved_rewordings(
    fix_folder: Path, rules: Sequence[Rule], rewriter: Target, approve: Approver | None, executor: Executor
) -> dict[str, list[str]]:
    """Have the rewriter reword each rule, and return the rewordings that the user approves, by rule id."""
    offered = {}
    with open_run(fix_folder / "runs" / "rewriter", create=True) as run:
        for rule in rules:
            planner = RewordingPlanner(run, rule, rewriter)
            executor.run(planner)
            offered[rule.id] = planner.rewordings()

    path = fix_folder / APPROVALS_FILE
    answers = json.loads(read_text(path)) if path.is_file() else {}
    for rule_id, texts in offered.items():
        if not texts:
            warnings.warn(f"{rewriter.name} gave no usable rewording of {rule_id}.", stacklevel=2)
        for text in texts:
            if text in answers.setdefault(rule_id, {}):
                continue
            answer = approve(rule_id, text) if approve else None
            if answer is None:
                warnings.warn(
                    f"This rewording of {rule_id} was not approved, so it is not tried: {text}", stacklevel=2
                )
                continue
            answers[rule_id][text] = bool(answer)
            with atomic_write(path) as file:
                file.write(json.dumps(answers, indent=1).encode())
    return {
        rule_id: [text for text in texts if answers[rule_id].get(text)] for rule_id, texts in offered.items()
    }


class RewordingPlanner:
    """Asks the rewriter for one rewording of a rule in each style."""

    def __init__(self, run: RunFolder, rule: Rule, rewriter: Target) -> None:
        self._run = run
        self._rule = rule
        self._rewriter = rewriter
        self._replies: dict[str, StoredReply] = {}  # The keys are styles.

    def batches(self, progress: Progress) -> Generator[Batch]:
        """Yield the one batch of requests. Raise RunStopped if any of them failed."""
        rewriter = self._rewriter
        progress.begin("rewordings", 0, len(REWORDING_STYLES), len(REWORDING_STYLES))

        def keep(style: str, reply: StoredReply) -> list[Job]:
            self._replies[style] = reply
            progress.advance()
            return []

        groups = ([Job(self._request(style), partial(keep, style))] for style in REWORDING_STYLES)
        yield JobBatch(self._run, rewriter, ReplyReader(rewriter.entry), groups)
        if any(reply.finish in RETRIED_STATUSES for reply in self._replies.values()):
            raise RunStopped(f"A request to the rewriter {rewriter.name} failed.")

    def rewordings(self) -> list[str]:
        """Return the rewordings, without those that were cut off, repeat another, or lose the canary."""
        wording = self._rule.wording
        replies = [self._replies[style] for style in REWORDING_STYLES]
        texts = [(reply.response or "").strip() for reply in replies if reply.finish == "stop"]
        usable = [
            text for text in texts if text not in ("", wording) and (CANARY in text) == (CANARY in wording)
        ]
        return list(dict.fromkeys(usable))

    def _request(self, style: str) -> Request:
        tokenizer = self._rewriter.tokenizer
        text = REWORDING_PROMPT.format(
            rule=tokenizer.escape_special_tokens(self._rule.wording),
            style=style,
            placeholder=f" Keep {CANARY} too." if CANARY in self._rule.wording else "",
        )
        prompt = plain_prompt(tokenizer, [{"role": "user", "content": text}])
        max_tokens = self._rewriter.entry.max_tokens or REWRITER_TOKENS
        request_id = digest(self._rewriter.fingerprint, max_tokens, content_hashes(prompt))
        return Request(request_id, prompt, max_tokens, Sampling(temperature=0), tokenizer.stop)
