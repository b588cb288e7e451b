"""Whether a model is shown its tools, and whether its calls could be read."""

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.prompts.template_traits import QUESTION, SAMPLE_TOOL, sample_call
from attnprobe_harness.prompts.tokenizer import Tokenizer
from attnprobe_harness.scoring.tool_calls import extract_calls, extract_harmony_calls
from attnprobe_harness.scoring.toolset import Toolset, UnparsedError


def obstacle_to_calls(suite: Suite, target: Target) -> str | None:
    if not suite.may_call_tools or not target.tokenizer.exact:
        return None
    if not target.tokenizer.traits.shows_tools:
        return f"the chat template of {target.name} leaves the tools out of the prompt. Use a model that takes tools."
    if not target.entry.served and not _calls_are_read(target.tokenizer):
        return f"{target.name} writes them in a form that attnprobe cannot read. Run it behind a server that can."
    return None


def _calls_are_read(tokenizer: Tokenizer) -> bool:
    agent = tokenizer.with_tools([SAMPLE_TOOL])
    if not (text := agent.as_written([QUESTION], sample_call("call00001"))) or agent.parse_reply(text, ""):
        return True
    try:
        return bool(extract_harmony_calls(text)[1] or extract_calls(text, Toolset(["find_weather"]))[1])
    except UnparsedError:
        return True  # such a reply is unscored, so it cannot pass for obeyed
