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
