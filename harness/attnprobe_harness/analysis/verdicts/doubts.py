"""What a run as a whole, or the way that it was scored, leaves in doubt about one rule."""

import math
from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.cells import KEY
from attnprobe_harness.analysis.verdicts.reason import Reason, doubt
from attnprobe_harness.analysis.verdicts.scoring_doubts import scoring_doubts
from attnprobe_harness.backends.protocol import ONE_TRIAL_AT_A_TIME
from attnprobe_harness.config.suite import Rule
from attnprobe_harness.store.meta import RunMeta, unknown_tool_names
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms.core import SWEEP

# These are about other places than the sweep's cells. Unlike the others, they put no doubt on those cells.
COVERAGE = ("untested_cells", "early_turns_only", "unfinished", "weak_baseline")
SHORTER_ON_THE_SERVER = 0.9
STEADY_FROM = 1000  # tokens. In shorter prompts, the provider's own template skews its count.
UNMERGED = doubt("unmerged", "Shards hold work that is not merged.", "Run `attnprobe merge` on it.")


def run_doubts(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """`trials` are the rule's, with `adhered` saying whether each obeyed."""
    meta = tables.meta
    if tables.unmerged:
        yield UNMERGED
    yield from _on_what_could_fail(meta, rule)
    yield from _on_coverage(tables, rule)
    if meta.replayed:
        yield from _on_conversations(meta, rule, trials)
    yield from scoring_doubts(tables, rule, trials)
    yield from _on_the_server(meta, trials)
    if meta.provenance.get("hooks") and meta.provenance.get("passes") != ONE_TRIAL_AT_A_TIME:
        message = (
            "An earlier attnprobe ran several trials in one pass, so the model's hooks may have missed some."
        )
        yield doubt("stale", message, "Run the sweep again.")


def unfit_cells(tables: RunTables, rule_id: str | None = None) -> int:
    """Return how many cells of a grid --skip-unfit left out, for one rule or for all."""
    meta, suite, place = tables.meta, tables.meta.suite, ["rule_id", *KEY]
    if meta.replayed:
        return 0
    cells = pd.concat([tables.trials[place], tables.missing[place], tables.skipped[place]]).drop_duplicates()
    if rule_id is not None:
        cells = cells[cells["rule_id"] == rule_id]
    applied = [rule.id for rule in suite.rules if rule.id not in meta.idle]
    rules = [name for name in applied if rule_id in (None, name)]
    axes = (rules, meta.lengths, meta.depths, suite.payloads or [None], suite.noise_density)
    return max(math.prod(map(len, axes)) - int((cells["arm"] == SWEEP).sum()), 0)


def _on_what_could_fail(meta: RunMeta, rule: Rule) -> Iterator[Reason]:
    if rule.id in meta.untestable:
        yield doubt("untestable", meta.untestable[rule.id], "Mend that in the suite, and run it again.")
    elif unknown := unknown_tool_names(rule, meta.tools):
        yield doubt(
            "unknown_tool",
            f"No logged reply calls {unknown[0]}, and the logs list no tools, so the name may be misspelt.",
            "List the agent's tools in the suite, as in tools: {file: tools.json}.",
        )
    if not meta.suite.controls and not meta.entry.logged:
        yield doubt(
            "no_controls",
            "The suite turns the controls off, so the check may pass without the rule, unseen.",
            "Remove controls: false, and run it again.",
        )


def _on_coverage(tables: RunTables, rule: Rule) -> Iterator[Reason]:
    replayed = tables.meta.replayed
    if unfit := replayed["unfit"] if replayed else unfit_cells(tables, rule.id):
        yield doubt(
            "untested_cells",
            f"{'Prompts' if replayed else 'Cells'} that --skip-unfit left out: {unfit:,}.",
            "Take the lengths, depths or turns that do not fit out of the suite.",
        )
    if replayed and (unreached := replayed["unreached"][rule.id]):
        place = f"{unreached[0]:,} tokens" if tables.meta.lengths else f"turn {unreached[0]:,}"
        yield doubt(
            "untested_cells",
            f"The suite lists {place}, and the rule has no trial there.",
            "Take it out of the suite, or add conversations that reach it.",
        )
    if tables.meta.adaptive == "unfinished":
        yield doubt("unfinished", "The adaptive sweep has not finished.", "Run the same command again.")


def _on_conversations(meta: RunMeta, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    assert meta.replayed is not None
    if skipped := meta.replayed["skipped"]:
        yield doubt(
            "unreadable_records",
            f"Records of the logs that could not be read: {skipped:,}.",
            "Mend or remove them. `attnprobe plan` gives their lines.",
        )
    if "lacking_quote" not in meta.replayed:
        if meta.not_applicable.get(rule.id):
            message = "An earlier attnprobe left trials out, and did not record why."
            yield doubt("stale", message, "Run the suite into this folder again, which reuses its replies.")
        return
    if lacking := meta.replayed["lacking_quote"].get(rule.id):
        yield doubt(
            "quote_missing",
            f"The policy is missing from {lacking:,} of {len(meta.fillers):,} system prompts, so those "
            "conversations were not tested.",
            "To test them too, write the rule as text: in place of quote:. Otherwise take them out of the logs.",
        )
    if hidden := meta.replayed.get("hidden_by_when", {}).get(rule.id):
        what = "fail its check" if meta.entry.logged else "follow a tool's result in such a turn"
        yield doubt(
            "hidden_by_when",
            f"After its when has matched, it leaves out {hidden:,} replies that {what}.",
            "Remove when, or move the condition to applies, as a Python check that reads history.",
        )
    usual, turns = meta.replayed["usual_turns"], trials.loc[trials["arm"] == SWEEP, "turn"]
    if rule.when and meta.suite.turns == "all" and len(turns) and 2 * (last := int(turns.max())) <= usual:
        yield doubt(
            "early_turns_only",
            f"Its when matches nothing after turn {last:,}, and a typical conversation has {usual:,} turns.",
            "Widen when or, if that is meant, list the turns to test under turns.",
        )


def _loses_tokens_with_length(swept: pd.DataFrame) -> bool:
    """Another tokenizer counts another number of tokens, but its ratio to ours should not depend on the length."""
    long = swept[(swept["length"] >= STEADY_FROM).fillna(False)]
    ratios = (long["server_prompt_tokens"] / long["prompt_tokens"]).groupby(long["length"]).mean().dropna()
    return bool((ratios < SHORTER_ON_THE_SERVER * ratios.cummax()).any())


def _on_the_server(meta: RunMeta, trials: pd.DataFrame) -> Iterator[Reason]:
    if trials["served_model"].nunique() > 1:
        yield doubt(
            "mixed_versions",
            "More than one version of the model answered under this name.",
            "Run it again with --model-version TAG.",
        )
    swept = trials.loc[
        (trials["arm"] == SWEEP) & (trials["status"] == "ok"),
        ["length", "prompt_tokens", "server_prompt_tokens"],
    ]
    if meta.lengths and not meta.template_counted and _loses_tokens_with_length(swept):
        yield doubt(
            "shorter_on_server",
            "The server's count of tokens falls behind ours as prompts grow, so it may be shortening them.",
            "Give the model's entry the server's tokenizer and its real context_window.",
        )
    shorter = swept["server_prompt_tokens"] < SHORTER_ON_THE_SERVER * swept["prompt_tokens"]
    if meta.template_counted and meta.lengths and shorter.any():
        yield doubt(
            "shorter_on_server",
            "The server counted over 10% fewer tokens than planned, so the real lengths are shorter.",
            "Give the model's entry the server's tokenizer, chat_template and chat_template_kwargs.",
        )
