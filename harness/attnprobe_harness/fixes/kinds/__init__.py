"""The kinds of fix, by their keys in a suite's `fixes`."""

from typing import Any

from attnprobe_harness.fixes.kinds import (
    examples,
    pin,
    place,
    prefill,
    remind,
    retry,
    steer,
    system_prompt,
    wording,
)
from attnprobe_harness.fixes.kinds.base import Fix

# A rule's fixes are applied in this order, so it is found by its old words before it is reworded.
FIXES: dict[str, type[Fix[Any]]] = {
    "system_prompt": system_prompt.ReplaceSystemPrompt,
    "place": place.Place,
    "wording": wording.Reword,
    "pin": pin.Pin,
    "remind": remind.Remind,
    "examples": examples.Examples,
    "prefill": prefill.Prefill,
    "retry": retry.Retry,
    "steer": steer.Steer,
}
