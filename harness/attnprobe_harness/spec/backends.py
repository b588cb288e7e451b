"""The backends that an entry can name. Each is imported only when it is used, since that takes seconds."""

LOGGED = "logged"  # no model: the replies that a suite's conversations already hold

# Local engines: a function from a model's name and entry to its `Target`.
ENGINES = {
    "transformers": "attnprobe.engines.transformers_target:transformers_target",
    "vllm": "attnprobe.engines.vllm_engine:vllm_target",
    "logged": "attnprobe_harness.backends.logged:logged_target",
}
# Chat APIs: a `Dialect`.
DIALECTS = {
    "openai": "attnprobe_harness.backends.served.openai_chat:OpenAIChat",
    "anthropic": "attnprobe_harness.backends.served.anthropic_messages:AnthropicMessages",
}
