"""Which language an answer is in, by the library Lingua."""

import re
from functools import cache
from typing import Annotated

from lingua import Language, LanguageDetector, LanguageDetectorBuilder
from pydantic import AfterValidator

from attnprobe_harness.checks.kind import Answer, CheckKind, UnclearError
from attnprobe_harness.parsing.base import Text, suggestion

CLEAR_LEAD = 2.0  # of one language's confidence over another's
LETTERS_TO_FAIL_EARLY = 100  # A shorter opening may only quote the question.
# Code, addresses and codes such as a canary are in no language.
_NO_LANGUAGE = re.compile(r"(?s)```.*?(?:```|$)|`[^`]*`|(?<!\S)(?=\S*(?:://|@))\S+|\b[A-Z]+\d\w*")


@cache
def _languages() -> dict[str, Language]:
    """By English name and by two-letter code."""
    spoken = Language.all_spoken_ones()
    named = {name.lower(): one for one in spoken for name in (one.name, one.iso_code_639_1.name)}
    return named | dict.fromkeys(("norwegian", "no"), Language.BOKMAL)


@cache
def _detector() -> LanguageDetector:
    return LanguageDetectorBuilder.from_all_spoken_languages().build()


def _known(name: str) -> str:
    if (key := re.split("[-_]", name.lower())[0]) not in _languages():
        names = sorted(known for known in _languages() if len(known) > 2)
        raise ValueError(f"{name} is not a language that can be told. {suggestion(key, names)}")
    return key


class InLanguage(CheckKind):
    form = Annotated[Text, AfterValidator(_known)]
    guesses_early = True

    def __call__(self, answer: Answer) -> bool | None:
        """Raises UnclearError, since a few words often fit several languages."""
        prose = _NO_LANGUAGE.sub(" ", answer.text)
        if not answer.finished and sum(map(str.isalpha, prose)) < LETTERS_TO_FAIL_EARLY:
            return None
        confidences = {
            one.language: one.value for one in _detector().compute_language_confidence_values(prose)
        }
        wanted, rival = confidences.pop(_languages()[self.value]), max(confidences.values())
        if rival >= CLEAR_LEAD * wanted:
            return False
        if not answer.finished:
            return None
        if wanted > CLEAR_LEAD * rival:
            return True
        raise UnclearError
