"""An option that takes one value keeps the last that it is given. This sees that none is dropped in silence."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from attnprobe.cli.output import say
from attnprobe_harness.errors import InputError

# Whoever names two of these expects both to be tested. Another option is often given again to override it.
REFUSED = ("model", "baseline", "judge")


class CarefulCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count == 1 or option.multiple or getattr(option, "is_flag", False):
                continue
            if option.name in REFUSED:
                raise InputError(f"{option.opts[0]} is given {count} times. Run the command once for each.")
            say(f"Warning: {option.opts[0]} is given {count} times, and only the last counts.")
        return super().parse_args(ctx, args)
