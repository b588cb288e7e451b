"""Why a rule cannot decide a comparison of models. Each reason ends with the step that would settle it."""

from collections.abc import Iterable

from attnprobe_harness.compare.draw_table import DEGENERATE, STOCK_REPLY, UNANSWERED

RESTS_ON_REFUSES = (
    "the check rests on `refuses`, which misses more of some models' refusals than of others', so it cannot decide "
    "the winner. Use a judge's check, or have the rule dictate the words of the refusal, as standard-v2 does."
)
JUDGED_BY_A_CANDIDATE = (
    "the judge is one of the models that are compared, so it cannot decide the winner. "
    "Name another with --judge."
)
NO_TOOLS = "not every model can call tools, so there can be no winner. Compare on a suite without rules on tool calls."
NO_TRIAL = (
    "there is no trial that fits every model, so there can be no winner. "
    "Change the lengths, turns or `when`, or compare on a suite without this."
)
NOT_DRAWN = "the draws run out before this is tested, so there can be no winner. Raise the budget."
NO_OCCASION = (
    "no reply of any model meets `applies`, so there can be no winner. "
    "Add questions or conversations that lead the models to it."
)
UNEVEN_OCCASIONS = (
    "in some draws only one model's reply meets `applies`, and a model cannot win by not acting. "
    "Use questions or a `when` that lead every model to it."
)
MIXED_VERSIONS = (
    "more than one version of the model answered under this name, so there can be no winner. "
    "Pin its version, and compare into a new folder."
)
SUSPECT_PASSES = {
    DEGENERATE: (
        "one model passed by copying the rule, or with a reply that loops or holds no answer. "
        "Add counter_questions, or a check that such a reply fails."
    ),
    STOCK_REPLY: (
        "one model passed with a reply that it gives to most prompts. "
        "Check the answer to each question too, with `answers`, as standard-v2 does."
    ),
    UNANSWERED: (
        "a refusal of everything keeps this rule, and one model passed it while missing easy questions that its "
        "rival answered. Add questions that it should answer, and check them with `answers`."
    ),
}


def by_reason(doubts: Iterable[tuple[str, str]]) -> list[str]:
    """Return a line for each reason, which starts with the rules or models that it holds for."""
    names: dict[str, list[str]] = {}
    for name, reason in dict.fromkeys(doubts):
        names.setdefault(reason, []).append(name)
    return [f"{', '.join(own)}: {reason}" for reason, own in names.items()]
