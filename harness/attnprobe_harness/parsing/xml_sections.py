"""Finds the XML tags that many prompts put around their sections, such as <rules>."""

import re

MAX_DEPTH = 8  # Only this many of the innermost tags are listed for a place.
_OPENING = re.compile(r"[ \t]*(<([\w:-]+)(?: [^<>\n]*)?>)")
_CLOSING = re.compile(r"</([\w:-]+)>")
_LINE = re.compile(r"[^\r\n]+")

Section = tuple[int, list[str]]  # From this place in the text on, these tags are open.


def find_sections(text: str) -> tuple[str, list[Section]]:
    """Return the text with spaces in place of its sections' tags, and the sections in order.

    A section's tag opens a line or closes one, and has a partner. Any other, as in "Wrap it in <b> tags", is text.
    """
    closed_names = set(_CLOSING.findall(text))
    sections: list[Section] = [(0, [])]
    open_tags: list[tuple[str, str]] = []  # Each is a name and the whole tag.

    def blanked(line: re.Match[str]) -> str:
        start = 0
        while (opening := _OPENING.match(line[0], start)) and opening[2] in closed_names:
            start = opening.end()
            open_tags.append((opening[2], opening[1]))
            sections.append((line.start() + start, [tag for _, tag in open_tags[-MAX_DEPTH:]]))
        stop = len(line[0].rstrip())
        names: list[str] = []
        while closing := _CLOSING.fullmatch(line[0], max(line[0].rfind("<", start, stop), start), stop):
            if len(names) == MAX_DEPTH or f"<{closing[1]}" in line[0][start : closing.start()]:
                break
            names.append(closing[1])
            stop = closing.start()
        for name in reversed(names):
            if open_tags and open_tags[-1][0] == name:
                open_tags.pop()
                sections.append((line.end(), [tag for _, tag in open_tags[-MAX_DEPTH:]]))
        return (" " * start + line[0][start:stop]).ljust(len(line[0]))

    return _LINE.sub(blanked, text), sections
