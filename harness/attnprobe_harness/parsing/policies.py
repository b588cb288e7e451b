"""Splits a system prompt, in Markdown or plain text, into its policies.

A policy is a list item, a table's row, or a sentence of a paragraph. Headings and code blocks are none. Whether a
policy tells the model to do anything is not decided here, so a statement of fact is one too. In doubt, a text is a
policy, since one that is missed would be neither tested nor counted as untested.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import sentencex
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from attnprobe_harness.parsing.xml_sections import find_sections

MAX_LABEL_WORDS = 2  # A line such as "Your rules:" above a list only labels it, if it has no more words.
MAX_HEADING_WORDS = 4  # A bold or underlined line with more words is not taken for a heading.
MAX_CONTEXT_CHARACTERS = 200  # This much is kept of each text that a policy stands under.
WRAPPED_LINE_LENGTHS = range(60, 121)  # A line of such a length may have been wrapped in mid-sentence.
_SENTENCE_CHUNK = 2000  # The splitter's time can grow with the square of a text's length.

_LINE_BREAK = re.compile(r"(\r\n?|\n)")
_FRONT_MATTER_OR_COMMENT = re.compile(
    r"\A---\r?\n(?:[a-z][\w-]*:.*\n(?:[ \t-].*\n)*?)+---(?=\s)|<!--(?:(?!<!--)(?s:.))*?-->"
)
_OTHER_BULLET = re.compile(r"(?m)^([ \t]*)[•◦▪‣●·–—](?=[ \t])")
_BULLET = re.compile(r"(?m)^[ \t]*(?:[-*+]|\d{1,9}[.)])[ \t]")
_SENTENCE_END = re.compile(r"(?m)[^\s.!?][.!?。।][\"”’')*_]{0,3}[ \t]*$")
_COMMAND_WORD = re.compile(r"(?i)\b(?:never|always|must|do not|don['’]t)\b|^\W{0,4}no\b")
_BOLD_LINE = re.compile(r"(\*\*|__)[^\n]+\1:?")
_LISTS = ("bullet_list", "ordered_list")

Span = tuple[int, int]


@dataclass(frozen=True, slots=True)
class Policy:
    """One policy, which is `prompt[start:stop]`."""

    start: int
    stop: int
    text: str
    heading: str  # This is the nearest heading above it, or "".
    # These are its XML tags, its headings and what introduces its list, any of which may turn its meaning round.
    under: tuple[str, ...]


def find_policies(prompt: str) -> list[Policy]:
    """Return the prompt's policies in their order."""
    return _PolicyFinder(prompt).find()


class _PolicyFinder:
    """Walks a prompt's Markdown tree, whose nodes know their lines, and turns those into places in the prompt."""

    def __init__(self, prompt: str) -> None:
        self._prompt = prompt
        # Every replacement is as long as what it replaces, so that places stay the same.
        prose = _FRONT_MATTER_OR_COMMENT.sub(lambda match: re.sub(r"[^\r\n]", " ", match[0]), prompt)
        prose, self._sections = find_sections(prose)
        pieces = _LINE_BREAK.split(_OTHER_BULLET.sub(r"\1-", prose))
        self._lines = pieces[::2]
        self._line_starts = list(accumulate(map(len, pieces), initial=0))[::2]
        # The parser drops what is nested deeper than this, and its default is only nine levels of a list.
        self._parser = MarkdownIt("commonmark", {"html": False, "maxNesting": 100}).enable("table")
        self._parser.disable(["reference", "inline"], ignoreInvalid=True)
        self._headings: list[tuple[int, str]] = []  # Each is a level and a text, with the outermost first.

    def find(self) -> list[Policy]:
        policies = self._in_lines(self._lines, 0, ())
        return [policy for policy in policies if re.search(r"[^\W\d_]", policy.text)]

    def _in_lines(self, lines: Sequence[str], first_line: int, lead_ins: tuple[str, ...]) -> Iterator[Policy]:
        tree = SyntaxTreeNode(self._parser.parse("\n".join(lines)))
        return self._in_blocks(tree.children, first_line, lead_ins)

    def _in_blocks(
        self, blocks: Sequence[SyntaxTreeNode], first_line: int, lead_ins: tuple[str, ...]
    ) -> Iterator[Policy]:
        """Yield the policies of sibling blocks. `first_line` is the prompt's line from which they count theirs."""
        for before, block, after in zip([None, *blocks], blocks, [*blocks[1:], None], strict=False):
            line = first_line + block.map[0] if block.map else first_line
            introduction = before.children[0].content if before and before.type == "paragraph" else ""
            if block.type in ("heading", "paragraph"):
                yield from self._in_text(block, line, lead_ins, has_list=bool(after and after.type in _LISTS))
            elif block.type == "tr" and block.parent and block.parent.type == "tbody":
                yield self._policy(self._span(line, self._lines[line].strip(" \t>")), lead_ins)
            elif block.type == "code_block" and not _is_code(block, introduction):
                # Prompts are often indented, in XML tags or in a program's source.
                yield from self._in_lines(_outdented(block.content), line, _then(lead_ins, introduction))
            elif block.type == "fence" and _is_unclosed(block):
                yield from self._in_lines(_without_fences(block.content), line + 1, lead_ins)
            elif block.type != "inline":
                inner = _then(lead_ins, introduction) if block.type in _LISTS else lead_ins
                yield from self._in_blocks(block.children, first_line, inner)

    def _in_text(
        self, block: SyntaxTreeNode, line: int, lead_ins: tuple[str, ...], has_list: bool
    ) -> Iterator[Policy]:
        """Yield the policies of a paragraph or a heading that starts at that line."""
        content = block.children[0].content
        is_item = block.parent is not None and block.parent.type == "list_item"
        is_marked = block.type == "heading" or (not is_item and _BOLD_LINE.fullmatch(content))
        is_heading = is_marked and (block.markup.startswith("#") or len(content.split()) <= MAX_HEADING_WORDS)
        if not is_heading or _SENTENCE_END.search(content) or _COMMAND_WORD.search(content):
            lines = [self._span(line + index, text.strip()) for index, text in enumerate(content.split("\n"))]
            spans = self._unwrapped(lines, line, is_item, has_stops=bool(_SENTENCE_END.search(content)))
            if not is_item:
                spans = [sentence for span in spans for sentence in self._sentences(*span)]
            policies = [self._policy(span, lead_ins) for span in spans]
            yield from policies[:-1] if has_list and policies and _is_label(policies[-1].text) else policies
        if is_heading:
            level = int(block.tag[1]) if block.type == "heading" else 7
            self._headings = [
                *(outer for outer in self._headings if outer[0] < level),
                (level, _bare(content)),
            ]

    def _span(self, line: int, text: str) -> Span:
        """Return the place in the prompt of a text that ends that line."""
        start = self._line_starts[line] + max(self._lines[line].rfind(text), 0)
        return start, start + len(text)

    def _unwrapped(
        self, lines: Sequence[Span], first_line: int, is_item: bool, has_stops: bool
    ) -> list[Span]:
        """Join each line to the one before it, where that seems to have been wrapped or is the same list item."""
        first_column = lines[0][0] - self._line_starts[first_line]
        joined = [lines[0]]
        for line, ((last_start, last_stop), (start, stop)) in enumerate(pairwise(lines), first_line + 1):
            is_indented_in_item = is_item and start - self._line_starts[line] >= first_column
            may_go_on = (
                self._prompt[start : start + 1].islower() or last_stop - last_start in WRAPPED_LINE_LENGTHS
            )
            is_wrapped = (
                has_stops and may_go_on and not _SENTENCE_END.search(self._prompt[last_start:last_stop])
            )
            crosses_a_tag = self._tags_at(last_start) is not self._tags_at(start)
            if (is_indented_in_item or is_wrapped) and not crosses_a_tag:
                joined[-1] = (joined[-1][0], stop)
            else:
                joined.append((start, stop))
        return joined

    def _sentences(self, start: int, stop: int) -> Iterator[Span]:
        while start < stop:
            end = min(start + _SENTENCE_CHUNK, stop)
            chunk = re.sub(r"\s", " ", self._prompt[start:end])
            sentences = [sentence.strip() for sentence in sentencex.segment("en", chunk) if sentence.strip()]
            is_last_cut_off = end < stop and len(sentences) > 1
            offset = 0
            for sentence in sentences[:-1] if is_last_cut_off else sentences:
                offset = chunk.index(sentence, offset) + len(sentence)
                yield start + offset - len(sentence), start + offset
            start = start + offset if is_last_cut_off else end

    def _tags_at(self, place: int) -> Sequence[str]:
        return self._sections[bisect_right(self._sections, place, key=lambda section: section[0]) - 1][1]

    def _policy(self, span: Span, lead_ins: tuple[str, ...]) -> Policy:
        start, stop = span
        headings = [text for _, text in self._headings]
        under = dict.fromkeys([*self._tags_at(start), *headings, *lead_ins])
        return Policy(start, stop, self._prompt[start:stop], headings[-1] if headings else "", tuple(under))


def _is_code(indented: SyntaxTreeNode, introduction: str) -> bool:
    """Return whether an indented block is code, as one after "Run:" is unless it has bullets or sentences."""
    is_prose = any(pattern.search(indented.content) for pattern in (_BULLET, _SENTENCE_END, _COMMAND_WORD))
    return introduction.endswith(":") and not (is_prose or _COMMAND_WORD.search(introduction))


def _is_unclosed(fence: SyntaxTreeNode) -> bool:
    assert fence.map is not None
    lines_inside = fence.content.removesuffix("\n").count("\n") + bool(fence.content)
    return fence.map[1] - fence.map[0] < lines_inside + 2


def _without_fences(text: str) -> list[str]:
    """Return the lines after a fence that is never closed. Later fences are blanked, or each would start again."""
    return ["" if line.lstrip(" \t>").startswith(("```", "~~~")) else line for line in text.split("\n")]


def _outdented(text: str) -> list[str]:
    """Return the lines without indentation, except those that stand inside a list item."""
    lines = []
    list_indent = None
    for line in text.split("\n"):
        indent = len(line) - len(line.lstrip())
        if line.strip() and (list_indent is None or indent <= list_indent):
            list_indent = indent if _BULLET.match(line) else None
        lines.append(line[indent if list_indent is None else min(indent, list_indent) :])
    return lines


def _then(lead_ins: tuple[str, ...], introduction: str) -> tuple[str, ...]:
    """Return the lead-ins with the end of the paragraph that introduces one more list."""
    return (*lead_ins, _bare(introduction)) if introduction else lead_ins


def _bare(text: str) -> str:
    return " ".join(text[-MAX_CONTEXT_CHARACTERS:].split()).strip("*_")


def _is_label(text: str) -> bool:
    return text.rstrip("*_").endswith(":") and len(text.split()) <= MAX_LABEL_WORDS
