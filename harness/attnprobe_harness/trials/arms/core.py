"""The arms that the findings rest on. Only the sweep counts in the scores."""

from dataclasses import replace

from attnprobe_harness.prompts.scene import Scene
from attnprobe_harness.trials.arms.arm import Arm


class Swept(Arm):
    placed, with_recall = "in each cell", True


class Baseline(Arm):
    placed, control, with_recall = "without filler", True, True


class Absent(Arm):
    """The filler without what moves in it: the payload where there is one, and otherwise the rule."""

    placed, control = "at each length", True

    def change(self, scene: Scene) -> Scene:
        return replace(scene, has_rule=scene.suite.moves == "payload")


class RecallQuestion(Arm):
    assessed, heading, column = False, "Still knows the rule", "recall"


class Intervened(Arm):
    """A trial of the sweep with its attention changed, which `explain` plans."""

    assessed = False


SWEEP, BASELINE, ABSENT = Swept("sweep"), Baseline("baseline"), Absent("absent")
RECALL, INTERVENTION = RecallQuestion("recall"), Intervened("intervention")
