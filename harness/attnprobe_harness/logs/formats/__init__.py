"""The log formats that can be read. A new format is one file in this folder and one line in `LOG_READERS`."""

from attnprobe_harness.logs.formats import (
    anthropic,
    claude_code,
    gemini,
    inspect_ai,
    langchain,
    langfuse,
    langsmith,
    litellm,
    message_lines,
    openai_chat,
    openai_responses,
    opentelemetry,
    opentelemetry_messages,
    sharegpt,
)
from attnprobe_harness.logs.formats.base import LogReader

# The first reader that recognises a record reads it. So a format that wraps another's messages goes above it.
LOG_READERS: dict[str, LogReader] = {
    "opentelemetry": opentelemetry.OpenTelemetryReader(),
    "langfuse": langfuse.LangfuseReader(),
    "langsmith": langsmith.LangSmithReader(),
    "litellm": litellm.LiteLLMReader(),
    "inspect_ai": inspect_ai.InspectReader(),
    "claude_code": claude_code.ClaudeCodeReader(),
    "message_lines": message_lines.MessageLinesReader(),
    "openai_chat": openai_chat.OpenAIChatReader(),
    "openai_responses": openai_responses.OpenAIResponsesReader(),
    "anthropic": anthropic.AnthropicReader(),
    "gemini": gemini.GeminiReader(),
    "opentelemetry_messages": opentelemetry_messages.OpenTelemetryMessagesReader(),
    "sharegpt": sharegpt.ShareGPTReader(),
    "langchain": langchain.LangChainReader(),
}
