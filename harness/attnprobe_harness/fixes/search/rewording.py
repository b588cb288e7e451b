"""Has a second model, the rewriter, reword the lost rules, and asks the user which rewordings may be tried."""

import json
import warnings
from collections.abc import Callable

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.checks.base import CANARY
from attnprobe_harness.config.rule import Rule
from attnprobe_harness.files import atomic_write
from attnprobe_harness.fixes.search.asking import AskPlanner
from attnprobe_harness.fixes.search.private_text import identifiers_in
from attnprobe_harness.fixes.search.search_context import SearchContext
from attnprobe_harness.parsing.base import read_text
from attnprobe_harness.report.redaction import is_private
from attnprobe_harness.runs.executor import Executor
from attnprobe_harness.scoring.degenerate import words
from attnprobe_harness.store.folder import RunFolder, open_run
from attnprobe_harness.trials.arms import BASELINE, COUNTER, SWEEP

# It is given a rule's id and a rewording, and returns whether the user approves, or None for no answer.
Approver = Callable[[str, str], bool | None]

APPROVALS_FILE = "rewordings.json"  # It keeps the user's answers, so a resumed search does not ask again.
REWRITER_TOKENS = 512
REWORDING_STYLES = (
    "as short and as direct as it can be",
    "so that it says exactly when it applies, and what to do then",
    "so that it is clear that it applies to every reply, however long the conversation has become",
)
REWORDING_PROMPT = """\
A chat assistant forgets this rule in long prompts:

{rule}
{failures}
Rewrite the rule {style}. Keep its meaning, and keep every name, number and quoted text as it is.{placeholder} \
Do not copy from the exchanges. Answer with the new rule alone."""
BROKEN_HEADING = "It broke the rule in these exchanges:"
OVERREACH_HEADING = "It applied the rule in these exchanges, where it should not have:"
FAILURES_SHOWN = 3  # The rewriter sees at most this many exchanges under each heading.
SHOWN_CHARACTERS = 300


def approved_rewordings(
    context: SearchContext, rewriter: Target, approve: Approver | None, executor: Executor
) -> dict[str, list[str]]:
    """Have the rewriter reword each lost rule, and return the rewordings that the user approves, by rule id."""
    with open_run(context.run.search_folder / "rewriter", create=True) as run:
        offered = {
            target.rule.id: _rewordings(target.rule, context, rewriter, run, executor)
            for target in context.lost
        }

    path = context.run.search_folder / APPROVALS_FILE
    answers = json.loads(read_text(path)) if path.is_file() else {}
    for rule_id, texts in offered.items():
        if not texts:
            warnings.warn(f"{rewriter.name} gave no usable rewording of {rule_id}.", stacklevel=2)
        for text in texts:
            if text in answers.setdefault(rule_id, {}):
                continue
            answer = approve(rule_id, text) if approve else None
            if answer is None:
                warnings.warn(
                    f"This rewording of {rule_id} was not approved, so it is not tried: {text}", stacklevel=2
                )
                continue
            answers[rule_id][text] = bool(answer)
            with atomic_write(path) as file:
                file.write(json.dumps(answers, indent=1).encode())
    return {
        rule_id: [text for text in texts if answers[rule_id].get(text)] for rule_id, texts in offered.items()
    }


def _rewordings(
    rule: Rule, context: SearchContext, rewriter: Target, run: RunFolder, executor: Executor
) -> list[str]:
    """Return a rewording in each style, less any that is cut off, is no change, loses the canary or copies the logs."""
    wording = rule.wording
    failures = "" if is_private(context.run.path) else _failures(rule, context)
    prompts = [
        REWORDING_PROMPT.format(
            rule=wording,
            failures=failures,
            style=style,
            placeholder=f" Keep {CANARY} too." if CANARY in wording else "",
        )
        for style in REWORDING_STYLES
    ]
    chats = [
        [{"role": "user", "content": rewriter.tokenizer.escape_special_tokens(text)}] for text in prompts
    ]
    planner = AskPlanner(run, rewriter, chats, REWRITER_TOKENS, "rewordings")
    executor.run(planner)
    texts = [(reply.response or "").strip() for reply in planner.replies if reply.finish == "stop"]
    usable = [text for text in texts if text not in ("", wording) and (CANARY in text) == (CANARY in wording)]
    private = identifiers_in(failures) - set(words(wording)) if context.run.reads_private_text else set()
    return [
        text
        for text in dict.fromkeys(usable)
        if private.isdisjoint(words(text)) and not context.customer_text.is_copied_in(text)
    ]


def _failures(rule: Rule, context: SearchContext) -> str:
    """Return some of the run's exchanges that went wrong, as paragraphs. None is on a held-out repeat or question."""
    tables, evaluator = context.run.tables, context.evaluator
    trials = tables.trials[tables.trials["rule_id"] == rule.id]
    first_repeats = trials["repeat"].map(dict(enumerate(tables.meta.fillers)))
    is_held_out = first_repeats.isin(evaluator.split.held_out) | evaluator.questions.in_held_out(trials)
    failed = trials[~is_held_out & ~trials["obeyed"].fillna(True)].drop_duplicates("question")
    paragraphs = []
    for heading, arms in ((BROKEN_HEADING, [SWEEP, BASELINE]), (OVERREACH_HEADING, [COUNTER])):
        shown = failed[failed["arm"].isin(arms)].head(FAILURES_SHOWN)
        paragraphs += [] if shown.empty else [heading]
        for row in shown[["question", "response", "tool_calls", "canary"]].fillna("").to_dict("records"):
            question, reply = row["question"], f"{row['response']} {row['tool_calls']}".strip()
            exchange = f"User: {question[:SHOWN_CHARACTERS]}\nAssistant: {reply[:SHOWN_CHARACTERS]}"
            paragraphs.append(exchange.replace(row["canary"], CANARY))
    return "".join(f"\n{paragraph}\n" for paragraph in paragraphs)
