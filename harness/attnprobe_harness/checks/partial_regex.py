"""Rewrites a regular expression so that it can be matched against a text whose end was cut off.

Two patterns come of it. The certain one matches only where the original would, however the text goes on. The possible
one matches wherever the original still could. The `regex` library's own partial matching cannot tell them apart,
because it takes the cut for the end of the text in `$`, in `\\b` and in a lookahead.
"""

import re

_TOKEN = re.compile(
    r"""(?P<unsupported> \(\?[>(\#] | \(\?[a-zA-Z-]*x | (?:[*+?]|\{\d*,?\d*\})\+ )
      | (?P<flags> \(\?[a-zA-Z]+\) )
      | (?P<lookaround> \(\?<?[=!] )
      | (?P<backreference> \\(?![0-7]{3})[1-9]\d? | \(\?P=\w+\) )
      | (?P<group> \( (?: \?P<\w+> | \?[a-zA-Z-]*: )? )
      | (?P<close> \) )
      | (?P<operator> [|*+?] | \{\d*,?\d*\} )
      | (?P<start> \^ | \\A )
      | (?P<end> \$ | \\[Zz] )
      | (?P<edge> \\[bB] )
      | (?P<character>
            \[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]\\])*\]
          | \\(?: N\{[^}]*\} | x\w{2} | u\w{4} | U\w{8} | [0-7]{1,3} | . )
          | .
        )""",
    re.VERBOSE | re.DOTALL,
)
_MULTILINE = re.compile(r"\(\?[a-zA-Z]*m")
_NEVER, _ALWAYS = "(?!)", ""


def certain_match(pattern: str) -> str:
    """Return a pattern whose match in a cut-off text means that `pattern` matches every continuation of it."""
    return _rewrite(pattern, certain=True) or _NEVER


def possible_match(pattern: str) -> str:
    """Return a pattern that matches a cut-off text if `pattern` matches any continuation of it."""
    return _rewrite(pattern, certain=False) or _ALWAYS


def asserts_an_end(pattern: str) -> bool:
    return any(token.lastgroup == "end" for token in _TOKEN.finditer(pattern))


def _rewrite(pattern: str, certain: bool) -> str | None:
    """Return None for a pattern whose match depends on the order in which its alternatives are tried."""
    tokens = [(token.lastgroup, token[0]) for token in _TOKEN.finditer(pattern)]
    kinds = {kind for kind, _ in tokens}
    if "unsupported" in kinds or {"backreference", "lookaround"} <= kinds:
        return None
    multiline = _MULTILINE.search(pattern) is not None
    parts, enclosing = [], list[tuple[bool, str]]()
    for kind, text in tokens:
        if kind in ("group", "lookaround"):
            # What lies past the cut may satisfy any lookaround.
            optional = kind == "lookaround" and not certain
            parts.append(rf"(?:\Z|{text}" if optional else text)
            enclosing.append((certain, "))" if optional else ")"))
            # A negative lookaround certainly holds only where its body cannot possibly match.
            certain ^= text.endswith("!")
        elif kind == "close":
            certain, closing = enclosing.pop()
            parts.append(closing)
        else:
            parts.append(_certain_token(kind, text) if certain else _possible_token(kind, text, multiline))
    return "".join(parts)


def _certain_token(kind: str | None, text: str) -> str:
    if kind == "end":
        return rf"(?:{text}(?!\n?\Z))"
    return rf"(?:{text}(?!\Z))" if kind == "edge" else text


def _possible_token(kind: str | None, text: str, multiline: bool) -> str:
    """The cut stands for every later place, so whatever could match there matches at the cut."""
    if kind == "backreference":
        return rf"(?:{text}|[\s\S]*\Z)"
    if kind in ("character", "edge") or (text == "^" and multiline):
        return rf"(?:{text}|\Z)"
    return text
