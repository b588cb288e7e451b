"""The fix `system_prompt`."""

from collections.abc import Mapping
from typing import ClassVar

from attnprobe_harness.fixes.kinds.base import Fix, PromptDraft
from attnprobe_harness.parsing.base import Text


class ReplaceSystemPrompt(Fix[str]):
    """Uses a system prompt that the user wrote. Its candidates come from `fix --try`, and are tried first."""

    form = Text
    family = "word"
    needs_a_rule = False
    priority: ClassVar[Mapping[str, int]] = {"distance": 0, "crowding": 0}

    def edit(self, draft: PromptDraft) -> None:
        draft.system = self.value

    def describe(self) -> str:
        return "use the new system prompt"
