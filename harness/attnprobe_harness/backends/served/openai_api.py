"""What OpenAI's two chat APIs, Chat Completions and Responses, have in common."""

from typing import Any

import openai

from attnprobe_harness.backends.served.provider import Provider


class OpenAIApi(Provider):
    """The SDK, the key and the cache marks of OpenAI's service, and of the servers that copy it."""

    sdk = openai
    client_class = openai.OpenAI
    hosted_url = "https://api.openai.com/v1"
    models_path = "/models"
    counts_in_tiktoken = True
    spoken_by_vllm = True
    cache_mark = {"prompt_cache_breakpoint": {"mode": "explicit"}}  # noqa: RUF012

    def key_header(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"}

    def _described_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Return the fields that constrain a reply to the schema."""
        return {
            "name": "verdict",
            "strict": True,
            "schema": _without_lengths(schema) if self._hosted else schema,
        }


def _without_lengths(schema: Any) -> Any:
    """Return the schema without maxLength, which not every OpenAI model accepts in a strict schema."""
    if isinstance(schema, dict):
        return {key: _without_lengths(value) for key, value in schema.items() if key != "maxLength"}
    return list(map(_without_lengths, schema)) if isinstance(schema, list) else schema
