from dataclasses import replace

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.prompts.prompt_spec import PromptSpec
from attnprobe_harness.trials.arms.core import Arm


class Neutral(Arm):
    """The same question after as many tokens of prose, which tells a conversation's content from its length."""

    placed, control, heading, column = (
        "in each cell",
        True,
        "Adherence after prose of the same length",
        "neutral",
    )

    def wanted(self, suite: Suite) -> bool:
        return suite.controls and suite.conversations is not None

    def change(self, scene: PromptSpec) -> PromptSpec:
        return replace(scene, in_prose=True)


NEUTRAL = Neutral("neutral")
