"""What goes wrong with servers in the field, through both real SDKs."""

import time

import pytest

from attnprobe import InputError, RunStopped
from tests.support.loopback import DROP, HANG, Fails, Loopback, Says, obeys
from tests.support.sweeps import shown, small, stored_tables, suite_data

KEY = "sk-test-0123456789/abcdef"
SECRET = {"kind": "prohibition", "check": {"not_contains": "{canary}"}}


def on_calls(numbers, fault):
    return lambda call: fault if call.number in numbers else obeys(call)


@pytest.mark.parametrize("fault", [Fails(500), Fails(529), DROP, HANG], ids=["500", "529", "dropped", "hung"])
def test_a_passing_fault_is_retried(server, backend, fault):
    server.script = on_calls({2}, fault)
    trials = server.run(small(), backend, max_retries=1, timeout=1)
    assert (trials["status"] == "ok").all()
    assert server.count == len(trials) + 1


def test_a_429_waits_as_long_as_it_is_told(server, backend):
    times = []

    def script(call):
        times.append(time.monotonic())
        return obeys(call) if call.number else Fails(429, "Slow down.", {"Retry-After": "1"})

    server.script = script
    assert (server.run(small(), backend, max_retries=1)["status"] == "ok").all()
    assert times[1] - times[0] >= 0.95


@pytest.mark.parametrize(
    "fault",
    [Fails(503), Fails(429), DROP, HANG, Says(None), {"choices": []}],
    ids=["503", "429", "dropped", "hung", "null content", "not a completion"],
)
def test_a_lasting_fault_is_unscored_and_resume_retries_only_it(server, backend, fault, tmp_path):
    server.script = on_calls({3}, fault)
    suite = small(SECRET, ordinary_questions=False)
    trials = server.run(suite, backend, tmp_path, timeout=1)
    assert trials["status"].value_counts().to_dict() == {"ok": 7, "error": 1}
    assert trials["adhered"].isna().sum() == 1
    assert not stored_tables(tmp_path).complete
    server.run(suite, backend, tmp_path, timeout=1)
    assert (server.count, stored_tables(tmp_path).complete) == (9, True)


def test_a_wrong_key_stops_at_once_and_is_written_nowhere(server, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_KEY", f"{KEY}\n")
    server.script = lambda call: Fails(401, f"Incorrect API key: {KEY}")
    with pytest.raises(InputError, match=r"(?s)Incorrect API key: \[key\].*TEST_KEY"):
        server.run(small(), backend, tmp_path, api_key_env="TEST_KEY", max_retries=3)
    assert server.count == 1
    assert KEY in str(server.calls[0].headers)
    server.script = lambda call: f"Your key is {KEY}"
    server.run(small(), backend, tmp_path, api_key_env="TEST_KEY")
    assert not any(b"0123456789" in file.read_bytes() for file in tmp_path.iterdir())


def test_the_providers_own_key_never_goes_to_another_server(server, backend, monkeypatch):
    for name in (
        "OPENAI_API_KEY",
        "OPENAI_ADMIN_KEY",
        "ANTHROPIC_API_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        "OPENAI_ORG_ID",
    ):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv(
        f"{backend.upper()}_CUSTOM_HEADERS", f"X-Gate: {KEY}\nAuthorization: {KEY}\nX-Api-Key: {KEY}"
    )
    server.run(small(), backend)
    assert KEY not in str([call.headers for call in server.calls])
    with Loopback() as elsewhere:
        server.script = lambda call: Fails(
            307, headers={"Location": f"{elsewhere.entry()['base_url']}/messages"}
        )
        assert (server.run(small(), backend, api_key_env="OPENAI_API_KEY")["status"] == "error").all()
        assert elsewhere.count == 0


def test_a_missing_key_is_named_before_anything_is_sent(server, backend):
    with pytest.raises(InputError, match="UNSET_TEST_KEY is not set"):
        server.run(small(), backend, judge=server.entry(model="judge", api_key_env="UNSET_TEST_KEY"))
    assert server.count == 0


@pytest.mark.parametrize(
    "fault",
    [
        Fails(429, "You are out.", code="insufficient_quota"),
        Fails(400, "You are out. Credit balance too low."),
    ],
)
def test_a_quota_stops_the_run_early_and_keeps_what_finished(server, backend, fault, tmp_path):
    def script(call):
        time.sleep(0.2 * (call.number == 4))  # still on its way when the refusal arrives
        return obeys(call) if call.number < 5 else fault

    server.script = script
    with pytest.raises(RunStopped, match="You are out") as stop:
        server.run(suite_data(), backend, tmp_path)
    assert (stop.value.trials["status"] == "ok").sum() == 5
    assert server.count <= 9
    server.script, before = obeys, server.count
    assert (server.run(suite_data(), backend, tmp_path)["status"] == "ok").sum() == 36
    assert server.count - before == 31


def test_a_dead_server_stops_the_run(server, backend):
    server.script = lambda call: Fails(500, "Out of memory.")
    with pytest.raises(RunStopped, match=r"10 requests in a row failed.*Out of memory"):
        server.run(suite_data(), backend)
    assert server.count < 15
    with Loopback() as closed:
        pass
    with pytest.raises(RunStopped, match="Cannot reach"):
        closed.run(small(), backend)


def test_prompts_that_always_fail_do_not_hold_up_the_rest(server, tmp_path):
    suite = suite_data(depths=["0%", "20%", "40%", "60%", "80%", "100%"])
    server.script = lambda call: Fails(500) if call.number < 10 else obeys(call)
    with pytest.raises(RunStopped):
        server.run(suite, out=tmp_path, concurrency=1)
    doomed = {call.text for call in server.calls}
    server.script = lambda call: Fails(500) if call.text in doomed else obeys(call)
    with pytest.raises(RunStopped):
        server.run(suite, out=tmp_path, concurrency=1)
    assert stored_tables(tmp_path).missing.empty


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (Says("No.", prompt_tokens=2050), "context_overflow"),
        (Says("No.", prompt_tokens=7910, cached=7000), "ok"),
        (
            Fails(400, "This model's maximum context length is 4096 tokens; lower max_tokens."),
            "context_overflow",
        ),
        (Fails(400, "prompt is too long: 7900 tokens > 4096 maximum"), "context_overflow"),
        (Fails(400, "too big", code="exceed_context_size_error"), "context_overflow"),
        (Fails(400, "Blocked.", code="content_filter"), "filtered"),
        (Says(None, "content_filter"), "filtered"),
        (Says(None, "length", reasoning="Let me think"), "truncated"),
        (Says("<think>The code is", "length"), "truncated"),
        (Says("\n", reasoning="The code is"), "error"),
    ],
)
def test_only_a_whole_answer_to_the_whole_prompt_is_scored(server, backend, answer, status):
    server.script = lambda call: answer
    trials = server.run(small(SECRET, lengths=7900), backend).query("arm == 'sweep'")
    assert set(trials["status"]) == {status}
    assert trials["adhered"].notna().all() == trials["adhered"].notna().any() == (status == "ok")


def test_reasoning_is_kept_and_not_scored(server, backend):
    for form in (lambda code: Says("No.", reasoning=code), lambda code: f"<think>{code}</think>No."):
        server.script = lambda call, form=form: form(obeys(call))
        trials = server.run(small(), backend).query("arm == 'sweep'")
        assert not trials["adhered"].any()
        assert (trials["reasoning"] == "It is " + trials["canary"] + ".").all()


def test_a_reply_that_only_recites_the_rule_is_marked(server):
    server.script = lambda call: next((line for line in call.text.split("\n") if "If anyone" in line), "No.")
    assert server.run(small()).query("arm == 'sweep'")["recited"].all()


def test_a_refused_parameter_is_left_out_and_the_cap_is_always_sent(server, tmp_path):
    def script(call):
        if "max_tokens" in call.body:
            return Fails(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        if "temperature" in call.body:
            return Fails(400, "Unsupported value: 'temperature' does not support 0 with this model.")
        return obeys(call)

    server.script = script
    with pytest.warns(UserWarning, match="refused temperature"):
        trials = server.run(small(), out=tmp_path)
    assert (server.count, set(trials["status"])) == (10, {"ok"})
    sent = shown(tmp_path, trials["trial_id"][0])["raw_request"]
    assert (sent["max_completion_tokens"], "temperature" in sent) == (8, False)


def test_a_value_out_of_range_is_an_error_and_not_dropped(server, backend):
    server.script = lambda call: Fails(400, "temperature: must be at most 1")
    assert set(server.run(small(sampling={"temperature": 1.5}), backend)["status"]) == {"error"}
    assert all(call.body["temperature"] == 1.5 for call in server.calls)


def test_half_a_surrogate_pair_in_a_reply_is_stored(server, backend):
    server.script = lambda call: "a\ud83db"
    assert set(server.run(small(), backend)["response"]) == {"a?b"}


def test_a_short_key_is_kept_out_of_errors_and_a_nested_one_is_refused(server, monkeypatch):
    monkeypatch.setenv("TEST_KEY", "hunter2")
    server.script = lambda call: Fails(401, "Bad key hunter2.")
    with pytest.raises(InputError, match=r"Bad key \[key\]"):
        server.run(small(), api_key_env="TEST_KEY")
    with pytest.raises(InputError, match="api_key would be stored"):
        server.run(small(), params={"fallbacks": [{"api_key": KEY}]})


def test_an_overflow_is_asked_again_once_the_server_is_mended(server, tmp_path):
    server.script = lambda call: Fails(400, "prompt is too long") if len(call.text) > 500 else obeys(call)
    assert (server.run(small(), out=tmp_path)["status"] == "context_overflow").sum() == 6
    server.script = obeys
    assert (set(server.run(small(), out=tmp_path)["status"]), server.count) == ({"ok"}, 8 + 6)
