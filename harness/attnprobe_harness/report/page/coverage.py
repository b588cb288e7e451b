"""Lays out the system prompt for the page, with each policy marked by its state."""

from dataclasses import dataclass

from attnprobe_harness.analysis.coverage import Coverage

MAX_CHARACTERS_SHOWN = 200_000
TONES = {"holding": "good", "broken": "bad", "undecided": "unsure", "not tested": ""}


@dataclass(frozen=True, slots=True)
class PromptPiece:
    """A policy, or the text between two, which has no state."""

    text: str
    state: str = ""
    tone: str = ""
    rule_ids: tuple[str, ...] = ()


def prompt_pieces(coverage: Coverage | None) -> list[PromptPiece]:
    """Return the whole prompt in pieces, or nothing if its text is left out."""
    if coverage is None or coverage.prompt.text is None:
        return []
    text = coverage.prompt.text[:MAX_CHARACTERS_SHOWN]
    pieces = []
    shown_to = 0
    for policy, state in zip(coverage.prompt.policies, coverage.states, strict=True):
        if policy.start >= len(text):
            break
        start = max(policy.start, shown_to)  # Quotes of what is no policy may overlap.
        pieces.append(PromptPiece(text[shown_to:start]))
        pieces.append(PromptPiece(text[start : policy.stop], state, TONES[state], policy.rule_ids))
        shown_to = max(policy.stop, shown_to)
    rest = "\n\n(The rest is left out here. summary.json lists every policy.)"
    return [*pieces, PromptPiece(text[shown_to:] + (rest if text != coverage.prompt.text else ""))]
