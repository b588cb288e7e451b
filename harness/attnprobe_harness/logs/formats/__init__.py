"""The log formats that can be read. A new format is one file in this folder and one line in `LOG_READERS`."""

from attnprobe_harness.logs.formats import (
    anthropic,
    langchain,
    message_lines,
    openai_chat,
    openai_responses,
    sharegpt,
)
from attnprobe_harness.logs.formats.base import LogReader

# The first reader that recognises a record reads it. So a format that wraps another's messages goes above it.
LOG_READERS: dict[str, LogReader] = {
    "message_lines": message_lines.MessageLinesReader(),
    "openai_chat": openai_chat.OpenAIChatReader(),
    "openai_responses": openai_responses.OpenAIResponsesReader(),
    "anthropic": anthropic.AnthropicReader(),
    "sharegpt": sharegpt.ShareGPTReader(),
    "langchain": langchain.LangChainReader(),
}
