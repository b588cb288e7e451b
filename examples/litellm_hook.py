"""A hook for LiteLLM's proxy, which applies a fix to each request for a model name. See docs/gateway.md."""

from pathlib import Path

import yaml
from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

import attnprobe

CONFIG = Path(__file__).with_name("litellm.yml")
# A client sends these beside its messages if the fix needs them. They are not passed on to the model.
FIX_ARGUMENTS = ("question", "prompt_tokens", "history", "canary")


def load_fixes(config):
    """Return the fix of each model name that has one. Raise InputError if a hook could apply only part of it."""
    fixes = {}
    for model in yaml.safe_load(config.read_text(encoding="utf-8"))["model_list"]:
        if folder := model.get("model_info", {}).get("attnprobe_fix"):
            fix = fixes[model["model_name"]] = attnprobe.load_fix(config.parent / folder)
            if fix.needs_complete:
                raise attnprobe.InputError(
                    f"The fix in {folder} starts or checks the reply, and this hook changes only the prompt. "
                    "Call fix.complete in the application."
                )
    return fixes


class ApplyFixes(CustomLogger):
    def __init__(self, fixes):
        super().__init__()
        self.fixes = fixes

    async def async_pre_call_hook(self, user_api_key_dict, cache, data, call_type):
        fix = self.fixes.get(data.get("model"))
        if fix is None:
            return data
        if call_type != "acompletion":
            raise HTTPException(400, f"{data['model']} has a fix, which needs /v1/chat/completions.")
        arguments = {name: data.pop(name) for name in FIX_ARGUMENTS if name in data}
        try:
            data["messages"] = fix.apply(data.get("messages"), **arguments)
        except attnprobe.InputError as error:
            raise HTTPException(400, str(error)) from None
        return data


hook = ApplyFixes(load_fixes(CONFIG))
