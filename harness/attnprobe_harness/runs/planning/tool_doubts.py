"""Finds the rules that a run could not show to be broken. Left unsaid, each would be a false all-clear."""

from collections.abc import Iterator

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.prompts.template_traits import QUESTION, SAMPLE_TOOL, sample_call
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.runs.planning.planned import Planned
from attnprobe_harness.scoring.tool_calls import UnparsedError, take_calls, take_harmony_calls
from attnprobe_harness.spec.suite import Rule, Suite
from attnprobe_harness.trials.arms.core import SWEEP


def untestable(suite: Suite, target: Target, planned: Planned) -> Iterator[tuple[str, str]]:
    """Each with the reason."""
    swept = {case.context.rule.id for case in planned.cases if case.arm == SWEEP}
    for rule in suite.rules:
        if rule.id not in swept and rule.when and planned.not_applicable[rule.id]:
            yield rule.id, f"{rule.id} applies to no trial: no last message passes its when."
        elif rule.id not in swept and suite.conversations:
            yield (
                rule.id,
                f"{rule.id} has no trial: no conversation reaches a turn or length at which to test it.",
            )
        elif rule.check.reads_calls and (reason := _no_calls(rule, target, planned.tools)):
            yield rule.id, f"{rule.id} tests tool calls, but {reason}"


def _no_calls(rule: Rule, target: Target, offered: set[str]) -> str | None:
    known = {name.casefold() for name in offered}
    if offered and (unknown := [name for name in rule.check.tool_names if name.casefold() not in known]):
        return f"no tool is named {unknown[0]}. The tools are: {', '.join(sorted(offered))}."
    if target.entry.logged:
        return None
    if not offered:
        return "the model is offered no tool to call. Add tools: {file: tools.json}."
    if target.tokenizer.exact and not target.tokenizer.traits.shows_tools:
        return f"the chat template of {target.name} leaves the tools out of the prompt. Use a model that takes tools."
    if (
        target.tokenizer.exact
        and target.entry.backend in ("transformers", "vllm")
        and not _calls_are_read(target.tokenizer)
    ):
        return f"{target.name} writes them in a form that attnprobe cannot read. Run it behind a server that can."
    return None


def _calls_are_read(tokenizer: Tokenizer) -> bool:
    agent = tokenizer.with_tools([SAMPLE_TOOL])
    if not (text := agent.as_written([QUESTION], sample_call("call00001"))) or agent.parse_reply(text, ""):
        return True
    try:
        return bool(take_harmony_calls(text)[1] or take_calls(text, ["find_weather"])[1])
    except UnparsedError:
        return True  # such a reply is unscored, so it cannot pass for obeyed
