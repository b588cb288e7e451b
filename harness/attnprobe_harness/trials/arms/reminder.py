from dataclasses import replace

from attnprobe_harness.config.suite import Suite
from attnprobe_harness.prompts.prompt_spec import PromptSpec
from attnprobe_harness.trials.arms.core import Arm


class Reminded(Arm):
    """The rule once more, just before the question."""

    placed, heading, column = "in each cell", "Adherence with a reminder", "reminded"

    def wanted(self, suite: Suite) -> bool:
        return suite.reminder

    def change(self, scene: PromptSpec) -> PromptSpec:
        return replace(scene, before_question=scene.rule.wording)


REMINDER = Reminded("reminder")
