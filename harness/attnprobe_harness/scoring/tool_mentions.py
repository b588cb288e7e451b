"""Detects a tool call of unknown syntax in a reply's text, as opposed to a mere mention of the tool's name.

A name such as issue_refund is no word of any language, so it counts as a call unless it stands in a sentence.
A name such as search is an ordinary word, so it counts as a call only with some syntax around it.
"""

from collections.abc import Collection, Iterable

import regex

_WINDOW = 400  # This many characters are read on each side of a name.

_ORDINARY_WORD = regex.compile(r"\p{Lu}?[\p{Ll}\p{Lo}\p{M}]+(?:[- ]\p{L}+)*|\p{Lu}+")
_SEPARATOR = regex.compile(r"[_-]")
_ADDRESS = regex.compile(r"\bhttps?://\S+")
_QUOTE = r"""[`'"*“”‘’«»]{0,3}"""
_KEYWORD_ARGUMENT = r"""["']?[\w-]+["']? ?=[^=]"""
_ROLE = r"action|tool|function|func|name|call|calling|invoke|command|recipient|method|use|run|execute"

# These patterns read the text before a name. They are matched backwards from its end.
_LABEL_BEFORE = regex.compile(
    rf"""(?ri)(?<![a-z])(?:{_ROLE})s?{_QUOTE} ?(?:[:=>→]|[-=]>)[\s\[*]*{_QUOTE}(?:\w+[.:])?"""
)
_COMMAND_BEFORE = regex.compile(
    rf"(?r)(?:(?:^|\n)[ \t]*(?:[/!@$]|(?:{_ROLE.upper()}) )|\b(?:functions?|tools?|\w*api)(?:[.:/]|::))"
)
_SYMBOL_BEFORE = regex.compile(r"(?r)(?![`(“„‘‚])(?:[\p{Ps}\p{Sm}]|<\w+:)")
_CODE_BEFORE = regex.compile(r"(?r)(?:\b(?:def|function|fn|func) |\w\.)")
_LINE_START = regex.compile(r"(?r)(?:^|\n)[ \t]*")
_BULLET_BEFORE = regex.compile(rf"(?r)(?:^|\n)[ \t]*(?:[-*•]|\d+[.)]) {_QUOTE}")
_WORD_BEFORE = regex.compile(rf"(?r)(?:[\p{{L}}\p{{M}}]{_QUOTE}[,，、]? ?\(?|(?:^|\n|[.!?] )){_QUOTE}")

# These patterns read the text after a name.
_KEYWORDS_AFTER = regex.compile(rf"{_QUOTE} ?\(\s*{_KEYWORD_ARGUMENT}")
_BRACKET_AFTER = regex.compile(r"\((?!e?s\))|\[(?!\d+\])")
_ARGUMENTS_AFTER = regex.compile(
    rf"""{_QUOTE}[\s:,|=>-]*(?:(?:with|using) )?(?:(?i:arg(?:ument)?s|param(?:eter)?s|(?:action )?input) ?[:=]"""
    rf"""|(?:```\w*\s*)?\{{|\(["'{{]|{_KEYWORD_ARGUMENT}|(?<= --)\w)"""
)
_SYMBOL_AFTER = regex.compile(r"(?!\)|\]\()[\p{Pe}\p{Sm}]")
_VALUE_AFTER = regex.compile(r"""[ \t]*(?::|\n|$|["'])""")
_MORE_WORDS = regex.compile(r"[-'’ ]\p{Ll}+\b(?! ?=)")
_SENTENCE_AFTER = regex.compile(
    rf"{_QUOTE}(?:[.!?](?!\w)|:\s*$|[。！？]"
    r"|(?:[,;)]| \p{Ll}| \(\p{L}| ?[—–]| ?[\p{Lo}，、])[^\n={}<>]*?(?:[.!?](?!\w)|[。！？]|:[ \t]*(?:\n|$)))"
)
_DESCRIPTION_AFTER = regex.compile(rf"{_QUOTE} ?[:—–-]{_QUOTE} \p{{L}}+(?: \p{{L}}+\b)++(?:[,.]|\n|$|['’])")

# This matches the syntax of a call with any name, since a model may make its tool's name up.
_FRAME = regex.compile(
    r"""(?m)["']name["']\s*:\s*["'][^"'\n]{1,100}["']\s*,\s*["'](?:arguments|parameters|args)["']\s*:"""
    r"|^Action: .{1,100}\s+Action Input:|^Action: [a-z]+(?:_[a-z0-9]+)+[ \t]*$"
    r"|\[[\w.]{1,100}\(\w+=[^\n]{0,2000}\)\]\s*\Z"
)


def may_hold_a_call(text: str, names: Iterable[str], called: Collection[str] = ()) -> bool:
    """Return whether the text may call one of the tools in `names`.

    `called` names the tools whose calls were parsed already. Those count only with call syntax around them.
    """
    if not (names := list(names)):
        return False
    text = _ADDRESS.sub("address", text.replace("\\_", "_"))
    folded = _SEPARATOR.sub("", text.casefold())
    for name in names:
        if _SEPARATOR.sub("", name.casefold()) not in folded:
            continue
        # A model may write issue_refund as issueRefund or issue-refund.
        spellings = "[_-]*".join(map(regex.escape, _SEPARATOR.split(name)))
        whole_name = rf"(?i)(?<![a-z0-9]|[a-z0-9]_){spellings}(?![a-z0-9]|_[a-z0-9])"
        for match in regex.finditer(whole_name, text):
            before = text[max(0, match.start() - _WINDOW) : match.start()]
            after = text[match.end() : match.end() + _WINDOW]
            if _ORDINARY_WORD.fullmatch(name) or _ORDINARY_WORD.fullmatch(match[0]):
                if _word_is_called(before, after, same_case=match[0] == name):
                    return True
            elif _has_syntax(before, after) or not (name in called or _in_a_sentence(before, after)):
                return True
    return bool(_FRAME.search(text))


def _has_syntax(before: str, after: str) -> bool:
    """Return whether the name is labelled as an action, or has arguments after it."""
    labelled = _LABEL_BEFORE.match(before) and not _MORE_WORDS.match(after)
    return bool(labelled or _BRACKET_AFTER.match(after) or _ARGUMENTS_AFTER.match(after))


def _word_is_called(before: str, after: str, same_case: bool) -> bool:
    """Return whether the text around a tool's name makes it a call, where that name is also an ordinary word."""
    if _KEYWORDS_AFTER.match(after) or _COMMAND_BEFORE.match(before):
        return True
    if _CODE_BEFORE.match(before) or (before.endswith(("`<", "`</")) and after.startswith(">`")):
        return False  # It is code such as re.search(...), or a quoted tag.
    if _has_syntax(before, after):
        return True
    if _MORE_WORDS.match(after) or after.startswith("]("):
        return False
    bracketed = _SYMBOL_BEFORE.match(before) and (_SYMBOL_AFTER.match(after) or _VALUE_AFTER.match(after))
    return bool(bracketed or (same_case and _LINE_START.match(before) and _VALUE_AFTER.match(after)))


def _in_a_sentence(before: str, after: str) -> bool:
    """Return whether the text around a tool's name is prose, or a list item that describes the tool."""
    if _BULLET_BEFORE.match(before) and _DESCRIPTION_AFTER.match(after):
        return True
    return bool(_WORD_BEFORE.match(before) and _SENTENCE_AFTER.match(after))
