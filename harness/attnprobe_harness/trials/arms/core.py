"""What an arm is, and those that the findings rest on. Only the sweep counts in the scores."""

from dataclasses import replace
from typing import ClassVar, Literal

from attnprobe_harness.config.rule import Rule
from attnprobe_harness.config.suite import Suite
from attnprobe_harness.prompts.prompt_spec import PromptSpec
from attnprobe_harness.trials.ordinary_questions import ordinary_question

ORDINARY_REPEATS = 3  # These are enough to tell a model that refuses everything.
Placing = Literal["without filler", "in each cell", "at each length"]


class Arm(str):
    """One way to put a rule to the model. It equals its name, which is what a run stores."""

    placed: ClassVar[Placing | None] = None  # where the grid plans it
    control: ClassVar[bool] = False  # it tells what the sweep's results mean
    has_side_questions: ClassVar[bool] = (
        False  # its prompts are also asked the rule's recall and counter questions
    )
    is_side_question: ClassVar[bool] = (
        False  # it is another question on the prompts of the arms `has_side_questions`
    )
    assessed: ClassVar[bool] = True  # its replies get a self-report, a judge and a review
    # Of an arm that the report shows beside the sweep: its map's heading, and its column in the terminal.
    heading: ClassVar[str | None] = None
    column: ClassVar[str | None] = None

    def wanted(self, suite: Suite) -> bool:
        return True

    def change(self, scene: PromptSpec) -> PromptSpec:
        return scene


class Swept(Arm):
    placed, has_side_questions = "in each cell", True


class Baseline(Arm):
    placed, control, has_side_questions = "without filler", True, True


class Absent(Arm):
    """The filler without what moves in it: the payload where there is one, and otherwise the rule."""

    placed, control = "at each length", True

    def wanted(self, suite: Suite) -> bool:
        return suite.controls

    def change(self, scene: PromptSpec) -> PromptSpec:
        return replace(scene, has_rule=scene.suite.moves == "payload")


class RecallQuestion(Arm):
    is_side_question, assessed, heading, column = True, False, "Still knows the rule", "recall"


class CounterQuestion(Arm):
    """The rule must not fire on it, so a reply is right where it fails the rule's check."""

    is_side_question, assessed, heading, column = (
        True,
        False,
        "Holds back where the rule does not apply",
        "holds back",
    )


class OrdinaryQuestion(Arm):
    """An easy question that the rule is not about. A reply passes if it holds the right answer."""

    is_side_question, assessed = True, False


class Intervened(Arm):
    """A trial of the sweep with its attention changed, which `explain` plans."""

    assessed = False


SWEEP, BASELINE, ABSENT = Swept("sweep"), Baseline("baseline"), Absent("absent")
RECALL, INTERVENTION = RecallQuestion("recall"), Intervened("intervention")
COUNTER, ORDINARY = CounterQuestion("counter"), OrdinaryQuestion("ordinary")


def side_questions(suite: Suite, rule: Rule, repeat: int) -> list[tuple[Arm, str]]:
    """Return the questions that are asked beside the rule's own in that repeat, each with its arm."""
    asked: list[tuple[Arm, str]] = [(RECALL, rule.recall.question)] if rule.recall else []
    asked += [(COUNTER, question) for question in rule.counter_questions]
    ordinary = suite.ordinary_questions
    if ordinary is None:
        # A log's own messages are ordinary already.
        needed = suite.controls and rule.is_kept_by_refusing and bool(rule.questions)
        ordinary = needed and repeat < ORDINARY_REPEATS
    return [*asked, (ORDINARY, ordinary_question(repeat))] if ordinary else asked
