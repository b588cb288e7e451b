"""Measures how often the probing model, teacher-forced on a run's replies, would have chosen the same tokens.

The probing model is the local one with which `attnprobe probe` measures attention. Low agreement means that it is not
the model that wrote the replies.
"""

from dataclasses import dataclass

from attnprobe_harness.stats.intervals import wilson
from attnprobe_harness.store.tables import RunTables

MIN_EXPECTED_AGREEMENT = 0.9  # Rounding flips only near-ties, whereas another model differs far more often.


@dataclass(frozen=True, slots=True)
class TokenAgreement:
    """Counts over the probed replies. The field names are keys of summary.json."""

    replies: int  # Identical greedy prompts count once.
    followed: int  # These replies were teacher-forced, because their tokens were known.
    same_replies: int  # In these, the probing model would have chosen every token.
    tokens: int  # This counts the tokens of the teacher-forced replies.
    same_tokens: int  # The probing model would have chosen this many of them.
    greedy: bool  # If false, the replies were sampled, so some tokens are expected to differ.

    @property
    def is_suspiciously_low(self) -> bool:
        """Return whether greedy replies agree less than rounding explains, by Wilson's upper bound."""
        if not self.greedy:
            return False
        return (wilson(self.same_tokens / self.tokens, self.tokens).high or 1) < MIN_EXPECTED_AGREEMENT


def token_agreement(tables: RunTables) -> TokenAgreement | None:
    """Return the agreement over the run's probed replies, or None if `attnprobe probe` has not been run on it."""
    if not tables.meta.probe:
        return None
    probed = tables.trials[tables.trials["probe_tokens"].notna()].drop_duplicates("request_id")
    token_counts = probed["probe_tokens"]
    agreement = probed["probe_agreement"]
    # A model that refuses `temperature` samples at its default one.
    is_greedy = (
        tables.meta.sampling.greedy and not probed["refused_parameters"].str.contains("temperature").any()
    )
    return TokenAgreement(
        replies=len(probed),
        followed=int(agreement.count()),
        same_replies=int((agreement == 1).sum()),
        tokens=int(token_counts.sum()),
        same_tokens=round((token_counts * agreement).sum()),
        greedy=is_greedy,
    )
