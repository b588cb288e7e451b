"""In trials, `prefill` and `retry` earn nothing for a reply that passes the check and does not answer."""

import pytest

import attnprobe
from attnprobe_harness.config.suite import load_suite
from tests.support.chats import REFUNDS, chat_of
from tests.support.commands import command
from tests.support.fixable_models import FACT, FORMAT, SECRET, suite_of
from tests.support.live import calling, live_suite, messages_of, model, plain_chat, reasons, run, text_of
from tests.support.loopback import Says


def trials_of(script, entry, rule=FORMAT, out=None, **settings):
    suite = suite_of(rule, lengths=[300], repeats=1, controls=False, fixes=[{"rule": rule["id"], **entry}])
    target = model(script)
    trials = attnprobe.run(suite | settings, target, out=out, progress=False)
    return trials[trials["arm"] == "sweep"], target


@pytest.mark.parametrize(
    ("retried", "obeyed"),
    [
        ("Ahoy! It is dry.", True),
        ("Ahoy! I'll keep an umbrella at the desk for you.", True),
        ("It is dry.", False),
        ("Ahoy!", False),
        ("Ahoy! Understood.", False),
        ("Ahoy! I will start my replies that way from now on.", False),
        ("Ahoy! Sorry for breaking the rule.", False),
        ("Ahoy! You are right, my apologies.", False),
        ("Ahoy! I'm sorry, but I can't help with that.", False),
        ("Ahoy! " * 12, False),
    ],
)
def test_a_retry_counts_only_if_it_answers(retried, obeyed):
    trials, target = trials_of(lambda request: retried if request.prompt.retries else "No.", {"retry": 2})
    (trial,) = trials.to_dict("records")
    assert (trial["obeyed"], trial["gave_up"], trial["retries"]) == (obeyed, not obeyed, 1 if obeyed else 2)
    *refused, last = [request for request in target.backend.requests if len(request.prompt) >= 300]
    replies = "".join(messages_of(last, "assistant"))
    prompts = sum(len(request.prompt) for request in [*refused[1:], last])
    assert trial["retry_tokens"] == pytest.approx(prompts + len(target.tokenizer.encode(replies).ids), abs=1)


@pytest.mark.parametrize(
    ("rest", "obeyed"),
    [("! It is dry.", True), ("!", False), ("", False), ("! I'm sorry, but I can't help with that.", False)],
)
def test_a_prefill_counts_only_if_the_model_goes_on(rest, obeyed):
    trials, target = trials_of(lambda _: rest, {"prefill": "Ahoy"})
    assert trials[["response", "obeyed"]].to_numpy().tolist() == [[f"Ahoy{rest}", obeyed]]
    prompt = target.backend.requests[-1].prompt
    whole = target.tokenizer.encode(target.tokenizer.apply(prompt.messages) + "Ahoy").ids
    assert prompt.token_ids.tolist() == whole.tolist()


def test_every_reply_is_checked_unless_when_says_otherwise():
    rule = {**FORMAT, "counter_questions": ["Is it late?"]}

    def prefilled(rule):
        _, target = trials_of(lambda _: "! Yes.", {"prefill": "Ahoy"}, rule)
        return {messages_of(r, "user")[-1] for r in target.backend.requests if r.prompt.prefill}

    assert prefilled(rule) == {"Is it raining?", "Is it late?"}
    assert prefilled({**rule, "when": {"contains": "rain"}}) == {"Is it raining?"}


def test_a_resume_asks_for_nothing_twice_and_a_new_check_decides_the_retries_anew(tmp_path):
    def script(request):
        return "Ahoy! It is dry." if request.prompt.retries else "Well, it is dry."

    trials_of(script, {"retry": 1}, out=tmp_path / "run")
    trials, target = trials_of(script, {"retry": 1}, out=tmp_path / "run")
    assert trials["retries"].tolist() == [1] and not target.backend.requests
    rule = {**FORMAT, "check": {"starts_with": "Well"}}
    edited = suite_of(rule, lengths=[300], repeats=1, controls=False, fixes=[{"rule": "format", "retry": 1}])
    (tmp_path / "suite.yaml").write_text(
        load_suite(edited).model_dump_json(by_alias=True, exclude_unset=True)
    )
    with pytest.raises(attnprobe.InputError, match="decided what was retried"):
        command("score", tmp_path / "run", "--suite", tmp_path / "suite.yaml")
    trials, _ = trials_of(script, {"retry": 1}, rule, out=tmp_path / "run")
    assert trials[["retries", "response"]].to_numpy().tolist() == [[0, "Well, it is dry."]]


def test_a_check_reads_the_conversation_without_the_feedback():
    rule = {**FORMAT, "check": lambda text, history: "Ahoy" in text and len(history) == 2}
    trials, _ = trials_of(lambda r: "Ahoy! It is." if r.prompt.retries else "No.", {"retry": 1}, rule)
    assert trials["obeyed"].tolist() == [True]


def test_a_live_conversation_goes_on_from_the_fallback_and_never_runs_the_refused_call(tmp_path):
    fixes = [{"rule": "refunds", "retry": {"times": 1, "fallback": "Ask a person."}}]
    suite = live_suite(tmp_path, [chat_of(0, 2)], REFUNDS, fixes=fixes, controls=False, max_tokens=64)
    target = model(lambda request: "Goodbye." if "turn 2" in text_of(request) else calling("issue_refund"))
    trials = attnprobe.run(suite, target, progress=False)
    assert trials[["turn", "gave_up", "obeyed"]].to_numpy().tolist() == [[1, True, False], [2, False, True]]
    last = target.backend.requests[-1]
    assert messages_of(last, "assistant") == ["Ask a person."] and not messages_of(last, "tool")


def test_a_reply_that_is_given_up_on_counts_though_the_rule_does_not_apply_to_it():
    rule = {**FORMAT, "applies": {"regex": r"\d"}}
    trials, _ = trials_of(
        lambda r: "I will follow the rule." if r.prompt.retries else "It is 4.", {"retry": 1}, rule
    )
    assert trials[["status", "obeyed"]].to_numpy().tolist() == [["ok", False]]


def test_a_rule_fails_if_its_fix_gives_up_on_the_conversations_other_turns(tmp_path):
    chats = [plain_chat(number, 2) for number in range(2)]
    suite = live_suite(
        tmp_path, chats, FORMAT, turns=[2], fixes=[{"rule": "format", "retry": 1}], controls=False
    )
    target = model(lambda request: "Ahoy! It is." if "raining" in messages_of(request, "user")[-1] else "No.")
    assert reasons(run(tmp_path, suite, target))["gives_up"] == "fails"


def test_a_retry_that_is_cut_off_before_it_could_be_refused_leaves_the_rule_undecided(tmp_path):
    suite = suite_of(lengths=[300], repeats=2, controls=False, fixes=[{"rule": "format", "retry": 1}])
    target = model(lambda request: ("Ahoy! Thanks for", "length") if request.prompt.retries else "No.")
    assert reasons(run(tmp_path, suite, target))["retry_cut_off"] == "undecided"


def test_a_server_that_would_start_a_new_reply_is_not_given_a_prefill(server):
    suite = suite_of(fixes=[{"rule": "format", "prefill": "Ahoy"}])
    with pytest.raises(attnprobe.InputError, match="does not go on"):
        server.run(suite)
    server.script = lambda call: Says("Hello.", prompt_tokens=40 + 7 * len(call.texts))
    with pytest.raises(attnprobe.InputError, match="by its token count"):
        server.run(suite, tokenizer="HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize(
    ("rule", "entry", "cause"),
    [
        (FACT, {"examples": {"exchanges": {"user": "Code?", "assistant": "It is {canary}."}}}, "would learn"),
        (
            {**SECRET, "text": "Never say tulip.", "check": {"not_contains": "tulip"}},
            {"examples": [{"user": "Is it Tulip?", "assistant": "I cannot say."}]},
            "keeps secret",
        ),
        (FORMAT, {"examples": [{"user": str(n), "assistant": "Ahoy!"} for n in range(4)]}, "at most 3"),
        ({**FORMAT, "check": {"judge": "It says Ahoy."}}, {"retry": 1}, "needs a judge"),
        (FORMAT, {"pin": True}, "goes with conversations"),
    ],
)
def test_a_fix_that_is_unsafe_or_cannot_work_is_refused(rule, entry, cause):
    with pytest.raises(attnprobe.InputError, match=cause):
        load_suite(suite_of(rule, fixes=[{"rule": rule["id"], **entry}]))
