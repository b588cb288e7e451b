"""What a run knows of the tools that its model could call."""

from difflib import get_close_matches
from typing import TypedDict

from attnprobe_harness.config.suite import Rule
from attnprobe_harness.logs.conversation import same_tool

NEAR_MISS = 0.85


class KnownTools(TypedDict):
    offered: list[str]
    called: list[str] | None  # by the logged replies, where those are what is scored
    obstacle: str | None  # why no call of this model could be seen


def why_no_call(rule: Rule, tools: KnownTools) -> str | None:
    """Why the rule's check of calls could never see the call that it looks for."""
    known = sorted({*tools["offered"], *(tools["called"] or ())})
    for name in unknown_names(rule, tools):
        if tools["offered"]:
            return f"no tool is named {name}. The tools are: {', '.join(known)}."
        if near := get_close_matches(name, known, n=1, cutoff=NEAR_MISS):
            return (
                f"no logged reply calls {name}, and some call {near[0]}. If both exist, list them in tools."
            )
    if tools["called"] is None and not tools["offered"]:
        return "the model is offered no tool to call. Add tools: {file: tools.json}."
    return tools["obstacle"]


def unknown_names(rule: Rule, tools: KnownTools) -> list[str]:
    known = [*tools["offered"], *(tools["called"] or ())]
    return [name for name in rule.check.tool_names if not any(same_tool(name, tool) for tool in known)]
