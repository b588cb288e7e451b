"""The backends that an entry can name. Each is imported only when it is used, since that takes seconds."""

from typing import Literal, NamedTuple

LOGGED = "logged"  # This is no model: its replies are those that a suite's conversations already hold.

# A backend may record the attention on a prompt's spans, teacher-force a given reply, and apply an intervention.
Ability = Literal["measure", "teacher_force", "steer"]


class Engine(NamedTuple):
    """A backend that runs in this process."""

    factory: str  # It names a function from a model's name and entry to its `Target`.
    abilities: frozenset[Ability] = frozenset()


ENGINES = {
    "transformers": Engine(
        "attnprobe.engines.transformers_target:transformers_target",
        frozenset(("measure", "teacher_force", "steer")),
    ),
    "vllm": Engine("attnprobe.engines.vllm_engine:vllm_target"),
    "logged": Engine("attnprobe_harness.backends.logged:logged_target"),
}
# Chat APIs: a `Dialect`.
PROVIDERS = {
    "openai": "attnprobe_harness.backends.served.openai_chat:OpenAIChat",
    "anthropic": "attnprobe_harness.backends.served.anthropic_messages:AnthropicMessages",
}
