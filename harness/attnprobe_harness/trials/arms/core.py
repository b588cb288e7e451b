"""What an arm is, and those that the findings rest on. Only the sweep counts in the scores."""

from dataclasses import replace
from typing import ClassVar, Literal

from attnprobe_harness.prompts.scene import Scene
from attnprobe_harness.spec.suite import Suite

Placing = Literal["without filler", "in each cell", "at each length"]


class Arm(str):
    """One way to put a rule to the model. It equals its name, which is what a run stores."""

    placed: ClassVar[Placing | None] = None  # where the grid plans it
    control: ClassVar[bool] = False  # it tells what the sweep's results mean
    with_recall: ClassVar[bool] = False  # its prompts are also asked the rule's recall question
    assessed: ClassVar[bool] = True  # its replies get a self-report, a judge and a review
    # Of an arm that the report shows beside the sweep: its map's heading, and its column in the terminal.
    heading: ClassVar[str | None] = None
    column: ClassVar[str | None] = None

    def wanted(self, suite: Suite) -> bool:
        return True

    def change(self, scene: Scene) -> Scene:
        return scene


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
