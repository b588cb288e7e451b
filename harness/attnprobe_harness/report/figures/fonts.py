"""Gives a figure's text a font that has its characters. Matplotlib's own lacks Chinese, Japanese and Korean."""

import logging
import warnings
from contextlib import suppress
from functools import cache
from textwrap import wrap

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from rich.cells import cell_len

from attnprobe_harness.report.labels import printable


def with_fonts(figure: Figure) -> Figure:
    texts = [text for text in figure.findobj(Text) if isinstance(text, Text)]
    own = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    used = {character for text in texts for character in text.get_text() if character.isprintable()}
    if lacking := frozenset(character for character in used if not own.get_char_index(ord(character))):
        families = _families_for(lacking)
        for text in texts:
            text.set_fontfamily([*text.get_fontfamily(), *families])
    return figure


def wrapped(text: str, columns: int) -> list[str]:
    """A Chinese or Japanese character takes two columns."""
    text = printable(text)
    return wrap(text, max(columns * len(text) // max(cell_len(text), len(text), 1), 1))


def _not_about_weight(record: logging.LogRecord) -> bool:
    """A fallback font often has one weight, which serves for bold text too."""
    return "font weight" not in record.getMessage()


@cache
def _families_for(lacking: frozenset[str]) -> list[str]:
    """The system is searched afresh, since matplotlib's list is as old as its first use."""
    logging.getLogger(font_manager.__name__).addFilter(_not_about_weight)
    families = []
    for path in sorted(font_manager.findSystemFonts()):
        with suppress(OSError, RuntimeError):  # a font that FreeType cannot read or scale
            font = FT2Font(path)
            if covered := {character for character in lacking if font.get_char_index(ord(character))}:
                font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                lacking -= covered
        if not lacking:
            return families
    warnings.warn(
        f"No installed font has {''.join(sorted(lacking)[:5])}, so the figures show boxes there. Install one, such as "
        "Noto Sans CJK, and run `attnprobe report` again. The page's own text is not affected.",
        stacklevel=2,
    )
    warnings.filterwarnings("ignore", "Glyph .* missing from")
    return families
