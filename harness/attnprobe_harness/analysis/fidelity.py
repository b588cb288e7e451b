"""How closely transformers, following a run's replies, came to choosing the same tokens."""

from dataclasses import dataclass

from attnprobe_harness.stats.intervals import wilson
from attnprobe_harness.store.tables import RunTables

LEAST_EXPECTED = 0.9  # rounding flips only near-ties; another model differs far more often


@dataclass(frozen=True, slots=True)
class Fidelity:
    replies: int  # probed; identical greedy prompts count once
    followed: int  # of those, the replies whose tokens were known
    same_replies: int
    tokens: int
    same_tokens: int
    greedy: bool

    @property
    def doubtful(self) -> bool:
        return (
            self.greedy and (wilson(self.same_tokens / self.tokens, self.tokens).high or 1) < LEAST_EXPECTED
        )


def probe_fidelity(tables: RunTables) -> Fidelity | None:
    if not tables.meta.probe:
        return None
    probed = tables.trials[tables.trials["probe_tokens"].notna()].drop_duplicates("request_id")
    counts, shares = probed["probe_tokens"], probed["probe_agreement"]
    return Fidelity(
        replies=len(probed),
        followed=int(shares.count()),
        same_replies=int((shares == 1).sum()),
        tokens=int(counts.sum()),
        same_tokens=round((counts * shares).sum()),
        greedy=tables.meta.sampling.greedy
        and not probed["refused_parameters"].str.contains("temperature").any(),
    )
