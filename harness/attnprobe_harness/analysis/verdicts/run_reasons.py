"""Reasons against a pass that come from the run as a whole: its suite, its coverage, its logs and its server.

Each `Reason` here leaves a rule undecided, and has a step that tells the user how to settle it. `meta.replayed` is set
where the prompts are conversations, and not filler text.
"""

import math
from collections.abc import Iterator

import pandas as pd

from attnprobe_harness.analysis.cells import CELL_KEY_COLUMNS
from attnprobe_harness.analysis.verdicts.reason import Reason, undecided_reason
from attnprobe_harness.analysis.verdicts.retry_reasons import retry_reasons
from attnprobe_harness.analysis.verdicts.scoring_reasons import scoring_reasons
from attnprobe_harness.backends.protocol import ONE_TRIAL_AT_A_TIME
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.store.meta import RunMeta, unknown_tool_names
from attnprobe_harness.store.tables import RunTables
from attnprobe_harness.trials.arms import SWEEP

# These kinds of reason cast no doubt on the results at the lengths, depths and turns that were tested.
COVERAGE_REASON_KINDS = ("untested_cells", "early_turns_only", "unfinished", "weak_baseline")
MIN_SERVER_TOKEN_RATIO = 0.9  # A server that counts less than this share of a prompt may have truncated it.
MIN_TOKENS_FOR_RATIO = 1000  # In shorter prompts, the provider's own template skews its count.


def run_reasons(tables: RunTables, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield the run's reasons against passing one rule, in the order in which the user should settle them.

    `trials` are the rule's, with `adhered` saying whether each obeyed.
    """
    meta = tables.meta
    if tables.unmerged:
        yield undecided_reason(
            "unmerged", "Shards hold work that is not merged.", "Run `attnprobe merge` on it."
        )
    yield from _check_cannot_fail_reasons(meta, rule)
    if meta.replayed:
        yield from _conversation_coverage_reasons(meta, rule)
        yield from _log_reasons(meta, rule, trials)
    else:
        yield from _unfit_reasons("Cells", count_unfit_cells(tables, rule.id))
        yield from _unfinished_reasons(meta)
    yield from scoring_reasons(tables, rule, trials)
    if meta.suite.guards_replies:
        yield from retry_reasons(tables.trials[tables.trials["rule_id"] == rule.id])
    yield from _server_reasons(meta, trials)
    if meta.provenance.get("hooks") and meta.provenance.get("passes") != ONE_TRIAL_AT_A_TIME:
        yield undecided_reason(
            "stale",
            "An earlier attnprobe ran several trials in one pass, so the model's hooks may have missed some.",
            "Run the sweep again.",
        )


def count_unfit_cells(tables: RunTables, rule_id: str | None = None) -> int:
    """Return how many cells --skip-unfit left out for not fitting the model's window, for one rule or for all."""
    meta, suite = tables.meta, tables.meta.suite
    if meta.replayed:
        return 0
    columns = ["rule_id", *CELL_KEY_COLUMNS]
    cells = pd.concat(
        [tables.trials[columns], tables.missing[columns], tables.skipped[columns]]
    ).drop_duplicates()
    rule_ids = [rule.id for rule in suite.rules if rule.id not in meta.idle]
    if rule_id is not None:
        cells = cells[cells["rule_id"] == rule_id]
        rule_ids = [rule_id] if rule_id in rule_ids else []
    axes = (rule_ids, meta.lengths, meta.depths, suite.payloads or [None], suite.noise_density)
    full_grid_size = math.prod(map(len, axes))
    return max(full_grid_size - int((cells["arm"] == SWEEP).sum()), 0)


def _check_cannot_fail_reasons(meta: RunMeta, rule: Rule) -> Iterator[Reason]:
    """Yield reasons if the suite may let the rule's check pass whatever the model does."""
    if rule.id in meta.untestable:
        yield undecided_reason(
            "untestable", meta.untestable[rule.id], "Mend that in the suite, and run it again."
        )
    elif unknown_tools := unknown_tool_names(rule, meta.tools):
        yield undecided_reason(
            "unknown_tool",
            f"No logged reply calls {unknown_tools[0]}, and the logs list no tools, so the name may be misspelt.",
            "List the agent's tools in the suite, as in tools: {file: tools.json}.",
        )
    if not meta.suite.controls and not meta.entry.logged:
        yield undecided_reason(
            "no_controls",
            "The suite turns the controls off, so the check may pass without the rule, unseen.",
            "Remove controls: false, and run it again.",
        )


def _unfit_reasons(unit: str, count: int) -> Iterator[Reason]:
    """Yield a reason if any cells or prompts were left out for not fitting the model's window."""
    if count:
        yield undecided_reason(
            "untested_cells",
            f"{unit} that --skip-unfit left out: {count:,}.",
            "Take the lengths, depths or turns that do not fit out of the suite.",
        )


def _unfinished_reasons(meta: RunMeta) -> Iterator[Reason]:
    if meta.adaptive == "unfinished":
        yield undecided_reason(
            "unfinished", "The adaptive sweep has not finished.", "Run the same command again."
        )


def _conversation_coverage_reasons(meta: RunMeta, rule: Rule) -> Iterator[Reason]:
    """Yield reasons if the conversations were not tested at every turn or length that the suite lists."""
    assert meta.replayed is not None
    yield from _unfit_reasons("Prompts", meta.replayed["unfit"])
    if unreached := meta.replayed["unreached"][rule.id]:
        place = f"{unreached[0]:,} tokens" if meta.lengths else f"turn {unreached[0]:,}"
        yield undecided_reason(
            "untested_cells",
            f"The suite lists {place}, and the rule has no trial there.",
            "Take it out of the suite, or add conversations that reach it.",
        )
    yield from _unfinished_reasons(meta)


def _log_reasons(meta: RunMeta, rule: Rule, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield reasons if records, conversations or replies of the logs were left out of the rule's test."""
    replayed = meta.replayed
    assert replayed is not None
    if unreadable := replayed["skipped"]:
        yield undecided_reason(
            "unreadable_records",
            f"Records of the logs that could not be read: {unreadable:,}.",
            "Mend or remove them. `attnprobe plan` gives their lines.",
        )
    if "lacking_quote" not in replayed:  # Older runs did not store what the remaining checks read.
        if meta.not_applicable.get(rule.id):
            yield undecided_reason(
                "stale",
                "An earlier attnprobe left trials out, and did not record why.",
                "Run the suite into this folder again, which reuses its replies.",
            )
        return
    if lacking_quote := replayed["lacking_quote"].get(rule.id):
        yield undecided_reason(
            "quote_missing",
            f"The policy is missing from {lacking_quote:,} of {len(meta.fillers):,} system prompts, so those "
            "conversations were not tested.",
            "To test them too, write the rule as text: in place of quote:. Otherwise take them out of the logs.",
        )
    if hidden := replayed.get("hidden_by_when", {}).get(rule.id):
        description = "fail its check" if meta.entry.logged else "follow a tool's result in such a turn"
        yield undecided_reason(
            "hidden_by_when",
            f"After its when has matched, it leaves out {hidden:,} replies that {description}.",
            "Remove when, or move the condition to applies, as a Python check that reads history.",
        )
    tested_turns = trials.loc[trials["arm"] == SWEEP, "turn"]
    if rule.when and meta.suite.turns == "all" and len(tested_turns):
        last_turn = int(tested_turns.max())
        usual_turns = replayed["usual_turns"]
        if 2 * last_turn <= usual_turns:
            yield undecided_reason(
                "early_turns_only",
                f"Its when matches nothing after turn {last_turn:,}, and a typical conversation has "
                f"{usual_turns:,} turns.",
                "Widen when or, if that is meant, list the turns to test under turns.",
            )


def _server_reasons(meta: RunMeta, trials: pd.DataFrame) -> Iterator[Reason]:
    """Yield reasons if the server changed its model during the run, or seems to have truncated the prompts."""
    if trials["served_model"].nunique() > 1:
        yield undecided_reason(
            "mixed_versions",
            "More than one version of the model answered under this name.",
            "Run it again with --model-version TAG.",
        )
    if not meta.lengths:
        return
    is_scored_sweep = (trials["arm"] == SWEEP) & (trials["status"] == "ok")
    sweep = trials.loc[is_scored_sweep, ["length", "prompt_tokens", "server_prompt_tokens"]]
    if meta.template_counted:
        if (sweep["server_prompt_tokens"] < MIN_SERVER_TOKEN_RATIO * sweep["prompt_tokens"]).any():
            yield undecided_reason(
                "shorter_on_server",
                "The server counted over 10% fewer tokens than planned, so the real lengths are shorter.",
                "Give the model's entry the server's tokenizer, chat_template and chat_template_kwargs.",
            )
    elif _token_ratio_falls_with_length(sweep):
        yield undecided_reason(
            "shorter_on_server",
            "The server's count of tokens falls behind ours as prompts grow, so it may be shortening them.",
            "Give the model's entry the server's tokenizer and its real context_window.",
        )


def _token_ratio_falls_with_length(sweep: pd.DataFrame) -> bool:
    """Return whether the ratio of the server's token count to ours is clearly lower in longer prompts.

    Another tokenizer counts another number of tokens, but its ratio to ours should not depend on the length.
    """
    long = sweep[(sweep["length"] >= MIN_TOKENS_FOR_RATIO).fillna(False)]
    ratios = (long["server_prompt_tokens"] / long["prompt_tokens"]).groupby(long["length"]).mean().dropna()
    return bool((ratios < MIN_SERVER_TOKEN_RATIO * ratios.cummax()).any())
