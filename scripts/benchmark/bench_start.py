"""`attnprobe --help`, from a new process."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from statistics import median

from measuring import Figure, timed


def measure() -> Iterator[Figure]:
    ask = partial(
        subprocess.run, [sys.executable, "-m", "attnprobe", "--help"], capture_output=True, check=True
    )
    yield Figure("median of 9", median(timed(ask)[1] for _ in range(9)), " s", at_most=0.5)
