"""Takes off what does not change what an answer says. Each step takes time linear in the text."""

import re
from unicodedata import normalize

FENCE = "```"

_LOOK_ALIKES = str.maketrans({"’": "'", "\u2010": "-", **dict.fromkeys("\u200b\u00ad\u2060\ufeff")})
_LINK = re.compile(r"\[([^\[\]]*)\]\([^()\s\[]*\)")
_MARKUP = re.compile(
    r"(?m)^ {0,3}(?:#{1,6} |>+ ?|[-+] |```\w*$)"  # what starts a heading, quotation, list item or code block
    r"|[*`]|~~|(?<!\w)_+|(?<=[^\W_])_{1,3}(?!\w)"
)
_OPEN_LINK = re.compile(r"\[[^\[\]]*(?:\](?:\([^()\s\[]*)?)?\Z")


def plain(text: str, case_sensitive: bool | None = False) -> str:
    text = normalize("NFKC", text).translate(_LOOK_ALIKES)
    return text if case_sensitive else text.casefold()


def without_markdown(text: str) -> str:
    return _MARKUP.sub("", _LINK.sub(r"\1", text))


def settled(text: str, ignore_markdown: bool | None = False) -> str:
    """Return the part of a cut-off text that stays as it is, however the text goes on.

    A cut inside a character leaves a replacement character. The last marks may yet turn out to be Markdown.
    """
    text = text.rstrip("\ufffd")
    return _OPEN_LINK.sub("", text).rstrip("~#+-_ \t\n") if ignore_markdown else text


def unfenced(text: str) -> str:
    """The inside of a code block that is the whole text. One that was cut off has no closing fence."""
    if not text.startswith(FENCE):
        return text
    inside = text.removeprefix(FENCE)
    if inside[:4].lower() == "json":
        inside = inside[4:]
    return inside.removesuffix(FENCE).strip()
