"""The `json` check: the whole answer is JSON, with the keys that are asked for."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from attnprobe_harness.checks.kind import Answer, CheckKind
from attnprobe_harness.checks.plain_text import FENCE, settled, unfenced


def _json_keys(value: Any) -> Any:
    if str(value).lower() in ("true", "yes"):
        return []
    if not isinstance(value, list | tuple):
        raise ValueError("should be true, or a list of the keys that the object must have.")
    return value


class JsonObject(CheckKind):
    form = Annotated[tuple[str, ...], BeforeValidator(_json_keys)]
    may_forbid_markdown = True

    def __call__(self, answer: Answer) -> bool | None:
        text, keys = answer.text, self.value
        if not answer.finished:
            # The cut may fall inside the opening fence or the closing one.
            if f"{FENCE}json".startswith((text := settled(text)).lower()):
                return None
            text = text.rstrip("`") if text.startswith(FENCE) else text
        text = unfenced(text)
        # Prose has failed however it goes on. Leaving it unscored would hide the very replies that broke the rule.
        if text and not text.startswith(("{", "[")):
            return False
        try:
            value, end = json.JSONDecoder(parse_constant=_refuse_constant).raw_decode(text)
        except (ValueError, RecursionError):
            return False if answer.finished else None
        if end < len(text) or (keys and not (isinstance(value, dict) and set(keys) <= value.keys())):
            return False
        return True if answer.finished else None


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")
