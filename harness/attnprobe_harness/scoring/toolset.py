"""The tools that a reply could call: which of them a call names, and what its arguments mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from attnprobe_harness.logs.conversation import bare_name, same_tool
from attnprobe_harness.scoring.tool_arguments import ArgumentTypes, literal, typed

# The words of a gpt-oss header stay glued to the name where a server drops the special tokens between them.
_GLUED_HEADER = re.compile(r"(?:commentary|analysis|json| )+\Z")


class UnparsedError(ValueError):
    """A reply holds a call that cannot be read."""


class UnknownToolError(UnparsedError):
    """A call's name does not say which tool it means."""


class UntypedArgumentError(UnparsedError):
    """No schema says whether an argument is text, and a check could tell the difference."""


@dataclass(frozen=True, slots=True)
class Toolset:
    names: Sequence[str] = ()
    complete: bool = True  # It is false where the reply had tools that nothing lists.
    types: ArgumentTypes = field(default_factory=dict)
    arguments_checked: bool = False

    def resolve(self, called: str) -> str:
        """Return the name of the tool that a call means. Raises UnknownToolError."""
        if called in self.names:
            return called
        bare = bare_name(called)
        for written in (called, bare, _GLUED_HEADER.sub("", bare)):
            matches = [
                name
                for name in self.names
                if same_tool(name, written) or written.casefold().endswith(f"__{name.casefold()}")
            ]
            if matches:
                return max(matches, key=len)
        if self.complete or any(_resembles(name, called) for name in self.names):
            raise UnknownToolError
        return called

    def argument(self, called: str, key: str, written: str) -> Any:
        """Return the value of an argument that was written as bare text. Raises UnparsedError."""
        if types := self.types.get(self.resolve(called), {}).get(key):
            return typed(written, types)
        if isinstance(value := literal(written), list | dict):
            return value
        if self.arguments_checked and not isinstance(value, str):
            raise UntypedArgumentError
        return written


def _resembles(name: str, called: str) -> bool:
    """Return whether a call may be a garbled form of the name, as issueRefund is and issue_refund_status is not."""
    wanted, written = (re.sub(r"[\W_]", "", one.casefold()) for one in (name, called))
    if written in (wanted, wanted * 2) or same_tool(called, name):
        return True
    return wanted in written and not re.fullmatch(r"[\w.:/ -]+", called)
