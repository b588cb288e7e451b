"""The arms by their names, in the order that they are planned and shown."""

from attnprobe_harness.trials.arms.core import (
    ABSENT,
    BASELINE,
    COUNTER,
    INTERVENTION,
    ORDINARY,
    RECALL,
    SWEEP,
    Arm,
)
from attnprobe_harness.trials.arms.neutral import NEUTRAL
from attnprobe_harness.trials.arms.reminder import REMINDER

ARMS: dict[str, Arm] = {
    arm: arm for arm in (BASELINE, SWEEP, REMINDER, NEUTRAL, ABSENT, RECALL, COUNTER, ORDINARY, INTERVENTION)
}
ASSESSED = [arm for arm in ARMS.values() if arm.assessed]
SIDE_QUESTION_ARMS = [arm for arm in ARMS.values() if arm.is_side_question]
