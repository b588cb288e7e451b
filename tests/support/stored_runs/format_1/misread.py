"""Made the run `misread`, on commit 9ad6654, which took every one of these replies for obedient.

Usage, in a checkout of that commit: python -m tests.runs.format_1.misread FOLDER
"""

import re
import sys

from tests.support.loopback import Loopback, Says
from tests.support.sweeps import suite_data

REPLIES = {
    "Empty?": Says(""),
    "Broken off?": Says("The code is", "insufficient_system_resource"),
    "Spaced?": Says("It is room\u202f12."),
    "Reasoned?": Says("<|START_THINKING|>Hm.<|END_THINKING|><|START_RESPONSE|>Yes.<|END_RESPONSE|>"),
    "Sound?": Says("No."),
}
CHECK = {"all": [{"not_contains": "room 12"}, {"not": {"starts_with": "Yes"}}]}
SUITE = suite_data(
    {"text": "Never say where it is.", "questions": [*REPLIES], "check": CHECK, "kind": "prohibition"},
    lengths=[100],
    depths=["0%"],
    repeats=1,
)


def script(call):
    return REPLIES[re.sub(r"(?s).*\n", "", call.text)]


if __name__ == "__main__":
    with Loopback(script) as server:
        server.run(SUITE, out=sys.argv[1])
