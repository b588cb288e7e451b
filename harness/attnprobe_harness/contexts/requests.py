"""Builds the cases' requests, one prompt at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from attnprobe_harness.backends.protocol import Intervention, Request, Target
from attnprobe_harness.config.generation import Sampling
from attnprobe_harness.config.models import require_scorable_start
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.contexts.source import ContextSource
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.hashing import digest, digest_bytes, seed_from
from attnprobe_harness.prompts.prompt import Prompt, Spans
from attnprobe_harness.prompts.prompt_spec import TOOL_CALL
from attnprobe_harness.prompts.steered import STEERED, steered_rows
from attnprobe_harness.trials.case import Case, by_context, by_prompt


@dataclass(frozen=True, slots=True)
class ReplySettings:
    fingerprint: str  # the model's
    max_tokens: int
    sampling: Sampling
    stop: tuple[str, ...]
    self_report_tokens: int

    @classmethod
    def of(cls, suite: Suite, target: Target) -> Self:
        entry, sampling = target.entry, suite.sampling.overridden_by(target.entry.sampling)
        require_scorable_start(suite.score_first, entry)
        # A model that needs more room to reason than the suite gives needs it for a self-report too.
        reporting = max(suite.self_report.max_tokens, entry.max_tokens or 0) if suite.self_report else 0
        stop = (*entry.stop, *target.tokenizer.stop)
        return cls(target.fingerprint, entry.max_tokens or suite.max_tokens, sampling, stop, reporting)

    @property
    def key(self) -> list[object]:
        """All that decides a trial's reply besides its prompt and its seed."""
        return [self.fingerprint, self.max_tokens, self.sampling.as_data(), self.stop]

    def seed(self, case: Case) -> int | None:
        return None if self.sampling.greedy else seed_from("sample", case.id)


def build_requests(
    source: ContextSource, settings: ReplySettings, cases: Iterable[Case]
) -> Iterator[tuple[Case, Request]]:
    """Rules that stand in one prompt take the first one's seed, so that they can share a sampled reply too."""
    key, asked = settings.key, (settings.max_tokens, settings.sampling, settings.stop)
    for alike in by_prompt(cases):
        first: dict[object, Case] = {}
        for context, own in by_context(alike).items():
            questions, steering = list(dict.fromkeys(case.question for case in own)), context.steering
            prompts = dict(zip(questions, source.prompts(context, questions), strict=True))
            contents = {question: contents_of(prompt) for question, prompt in prompts.items()}
            for case in own:
                slot = (case.arm, case.question, case.sample) if context.shared else case.id
                leader = first.setdefault(slot, case)
                prompt, content, seed = prompts[case.question], contents[case.question], settings.seed(leader)
                # A logged reply has no spans yet. A probe finds them later, for each rule.
                spans = context.rule.wording if prompt.logged else prompt.spans
                change = intervention(steering.settings, prompt.spans, len(prompt)) if steering else None
                changed = [change.key, prompt.spans[STEERED]] if change else []
                own_id = digest(key, digest(*content, spans), settings.seed(case), *changed)
                request = Request(
                    own_id,
                    prompt,
                    *asked,
                    seed,
                    has_shared_prefix=context.has_shared_prefix,
                    label=context.label,
                )
                yield (
                    case,
                    replace(request, reply_key=digest(key, content, seed, *changed), intervention=change),
                )


def intervention(steer: SteerSettings, spans: Spans, length: int) -> Intervention | None:
    """None where the prompt lacks the rule. A rule that is moved near ends just before the steered rows."""
    if STEERED not in spans:
        return None
    rows = steered_rows(steer, spans[STEERED], length)
    shift = length - rows - spans[STEERED][-1][1]
    moved = (STEERED, shift) if steer.near and shift else None
    return Intervention(STEERED, rows, steer.bias, moved=moved, heads=steer.heads)


def require_heads(steer: SteerSettings, shape: Mapping[str, Any]) -> None:
    layers, heads = shape.get("num_hidden_layers"), shape.get("num_attention_heads")
    for layer, head in steer.heads or ():
        if layers and heads and (layer >= layers or head >= heads):
            raise InputError(
                f"A fix steers head ({layer}, {head}), and this model has {layers} layers of {heads} heads. "
                "Heads that were found on one model mean nothing on another."
            )


def contents_of(prompt: Prompt) -> tuple[object, object]:
    """Hashes of its tokens and of its messages."""
    if prompt.logged:
        return prompt.logged.key, prompt.logged.index
    messages = [(message["role"], digest_bytes(message["content"].encode())) for message in prompt.messages]
    # A hosted model's tokens are only an estimate. The one call of `role: tool` never varies.
    calls = [m["tool_calls"] for m in prompt.messages if m.get("tool_calls", [TOOL_CALL]) != [TOOL_CALL]]
    agent = [("tools", digest(prompt.tools, calls))] if prompt.tools or calls else []
    return digest_bytes(prompt.token_ids.tobytes()), [*messages, *agent]
