"""What a reader must know about a run as a whole before trusting its numbers."""

from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.fidelity import probe_fidelity
from attnprobe_harness.analysis.verdicts.doubts import unfit_cells
from attnprobe_harness.analysis.verdicts.unscored import STATUSES
from attnprobe_harness.store.tables import RunTables, sweep_hash
from attnprobe_harness.trials.arms.core import ORDINARY, SWEEP

STALE_FIX = (
    "The run has changed since its fix was proven, so that is left out. `attnprobe fix` reuses its replies."
)


def run_notes(tables: RunTables) -> list[str]:
    replayed = tables.meta.replayed
    return [
        *(replayed["notes"] if replayed else ()),
        *_gaps(tables),
        *_dropped_rule(tables),
        *_server(tables),
        *_probe(tables),
        *([STALE_FIX] if tables.fix and not is_current_fix(tables) else ()),
    ]


def is_current_fix(tables: RunTables) -> bool:
    return tables.fix is not None and tables.fix.sweep == sweep_hash(tables.trials)


def _gaps(tables: RunTables) -> Iterator[str]:
    trials = tables.trials
    if tables.unmerged:
        yield f"Shards with work that is left out here: {tables.unmerged:,}. `attnprobe merge` joins them."
    if len(tables.missing):
        yield f"Trials not run yet: {len(tables.missing):,}. `attnprobe run` resumes the sweep."
    if tables.meta.adaptive == "unfinished":
        yield "The adaptive sweep has not finished, so some limits are undecided. The same command goes on with it."
    if unfit := unfit_cells(tables):
        yield f"Cells left out by --skip-unfit, of which nothing is known: {unfit:,}."
    for status, rows in trials[trials["status"].isin(STATUSES) & (trials["arm"] != ORDINARY)].groupby(
        "status"
    ):
        errors, (cause, step) = rows["error"].dropna(), STATUSES[str(status)]
        example = f" The first: {errors.iloc[0]}" if len(errors) else ""
        yield f"Trials with the status {status}: {len(rows):,}; {cause}. {step}{example}"
    judge = tables.meta.judge_name
    for column, name, again in (
        ("self_status", "Self-reports", "`attnprobe run`"),
        ("judge_status", "Judgements", f"`attnprobe score RUN --judge {judge}`"),
    ):
        counts = trials[column].value_counts().drop("ok", errors="ignore")
        if len(counts):
            remedy = f" {again} asks again." if {"missing", "error"} & set(counts.index) else ""
            yield f"{name} with no verdict: {', '.join(f'{n:,} {status}' for status, n in counts.items())}.{remedy}"
    if tables.meta.suite.reports == "inline":
        yield (
            "Inline self-reports come from a prompt of their own, with no question. Their agreement and false "
            "claims compare two different replies."
        )
    if tables.superseded:
        yield f"Trials from earlier settings of this run: {tables.superseded:,}. They are kept, and left out here."


def _dropped_rule(tables: RunTables) -> Iterator[str]:
    if tables.meta.replayed and not tables.meta.entry.logged:
        swept = tables.trials[tables.trials["arm"] == SWEEP]
        if dropped := int(swept["position"].isna().sum()):
            yield (
                f"In {dropped:,} trials the chat template leaves the rule out of the prompt, so the model never "
                "saw it. Some templates drop the system prompt after a tool's result."
            )


def _server(tables: RunTables) -> Iterator[str]:
    trials, meta = tables.trials, tables.meta
    counted = trials[trials["server_prompt_tokens"].notna() & (trials["status"] != "context_overflow")]
    excess = counted["server_prompt_tokens"] - counted["prompt_tokens"]
    if not meta.template_counted and not meta.entry.logged:
        theirs = f" The provider's own counts differ by {_extent(excess)} tokens." if len(excess) else ""
        yield (
            f"Lengths and positions are exact in {meta.tokenizer} over the message contents, since the "
            f"provider's template is private.{theirs}"
        )
    elif excess.any():
        yield (
            f"The server's prompt-token count differs from ours by {_extent(excess)}, so depths are not exact. "
            "Give the entry the server's tokenizer, chat_template and chat_template_kwargs."
        )
    if refused := {name for names in trials["refused_parameters"].dropna() for name in names.split(", ")}:
        drawn = " Its replies are drawn at its default temperature." if "temperature" in refused else ""
        yield f"The model refused {', '.join(sorted(refused))}, which was left out of its requests.{drawn}"
    if len(served := trials["served_model"].dropna().unique()) > 1:
        yield f"These trials mix the versions {', '.join(served)}. Rerun under one --model-version TAG."


def _probe(tables: RunTables) -> Iterator[str]:
    if (fidelity := probe_fidelity(tables)) is None or tables.meta.probe is None:
        return
    if fidelity.tokens:
        share = fidelity.same_tokens / fidelity.tokens
        remark = "" if fidelity.greedy else " They were sampled, so expect fewer than all."
        if tables.meta.entry.logged:
            remark = (
                " If another model wrote the logs, this attention is the probing model's, and not that one's."
            )
        elif fidelity.doubtful:
            remark = " That is too few for rounding: check that the weights and settings are the sweep's."
        yield (
            f"Transformers would have chosen {fidelity.same_tokens:,} of the probed replies' {fidelity.tokens:,} "
            f"tokens ({share:.1%}), and every token in {fidelity.same_replies:,} of {fidelity.followed:,} replies."
            + remark
        )
    if unknown := fidelity.replies - fidelity.followed:
        yield f"Probed at the prompt only, since the server's reply was empty or lacked its reasoning: {unknown:,}."
    if tables.unprobed:
        yield (
            f"Replies not probed yet: {tables.unprobed:,}, so the attention is not yet that of a fair sample. "
            "`attnprobe probe` goes on with them."
        )
    if tables.undrawn:
        yield f"Probed earlier and outside this sample, so left out: {tables.undrawn:,}. A larger --sample uses them."
    yield from tables.meta.probe["cautions"]


def _extent(differences: "pd.Series[int]") -> str:
    low, high = differences.min(), differences.max()
    return f"{low:+,}" if low == high else f"{low:+,} to {high:+,}"
