"""A server that cuts a few tokens from a prompt, one whose chat template is only shorter than ours, and a `vllm
serve` whose tokens are not ours.

tests/integration runs the real vLLM.
"""

import pytest

from attnprobe import InputError
from tests.support.loopback import Fails, Says, as_openai
from tests.support.real_tokenizers import DATED, SMOL, raw_tokenizer, tokenize_again
from tests.support.sweeps import small, stored_tables


def counting(template_shortfall, window=10_000):
    def script(call):
        whole = len(tokenize_again("byte-level", call.body["messages"])[1].input_ids) - template_shortfall
        return Says("No.", prompt_tokens=min(whole, window))

    return script


@pytest.mark.parametrize("template_shortfall", [0, 12])
def test_a_cut_as_small_as_a_rule_is_told_from_a_shorter_template(server, template_shortfall):
    server.script = counting(template_shortfall, window=400 - template_shortfall - 15)
    trials = server.run(small(lengths=[200, 400]), tokenizer=SMOL)
    cut = trials["prompt_tokens"] > 300
    assert cut.sum() == 6
    assert set(trials.loc[cut, "status"]) == {"context_overflow"} and trials.loc[cut, "adhered"].isna().all()
    assert set(trials.loc[~cut, "status"]) == {"ok"}
    assert 1 <= server.count - len(trials) <= 2  # one for each sequence of roles


def test_a_server_that_counts_as_we_do_is_asked_nothing_more(server):
    server.script = counting(0)
    trials = server.run(small(), tokenizer=SMOL)
    assert (set(trials["status"]), server.count) == ({"ok"}, len(trials))


def test_a_shortfall_that_cannot_be_explained_is_not_scored(server):
    server.script = lambda call: Fails(500) if call.body["max_tokens"] == 1 else counting(12)(call)
    assert set(server.run(small(), tokenizer=SMOL)["status"]) == {"context_overflow"}


@pytest.mark.parametrize(
    "params",
    [{"truncate_prompt_tokens": -1}, {"truncation": "auto"}, {"transforms": ["middle-out"]}],
    ids=str,
)
def test_an_entry_that_asks_for_truncation_is_refused(server, params):
    with pytest.raises(InputError, match="lets the server shorten a prompt"):
        server.run(small(), params=params)
    assert server.count == 0


def ids_of(call):
    return tokenize_again("byte-level", call.body["messages"])[1]["input_ids"]


def with_ids(ids):
    return {**as_openai(Says("It is.", prompt_tokens=len(ids))), "prompt_token_ids": ids}


def test_other_tokens_of_the_same_count_are_refused_before_any_trial(server):
    server.owner, server.script = "vllm", lambda call: {"tokens": [*ids_of(call)[:-1], 0]}
    with pytest.raises(InputError, match="tokenizes this prompt differently from token"):
        server.run(small(), tokenizer=SMOL)
    assert [call.path for call in server.calls] == ["/tokenize"]


def test_each_reply_is_checked_too_where_tokenize_is_closed(server, tmp_path):
    def script(call):
        if call.path == "/tokenize":
            return Fails(404)
        ids = ids_of(call)
        return with_ids([*ids[:300], 0, *ids[301:]] if len(ids) > 300 else ids)

    server.owner, server.script = "vllm", script
    with pytest.raises(InputError, match="from token 300 on"):
        server.run(small(), out=tmp_path, tokenizer=SMOL, concurrency=1)
    trials = stored_tables(tmp_path).trials
    assert trials["adhered"].notna().tolist() == (trials["arm"] == "baseline").tolist()
    assert server.calls[-1].body["repetition_penalty"] == 1


@pytest.mark.parametrize("served_breaks", ["\n\n", ""], ids=["by its template", "as gpt-oss is"])
def test_a_server_may_print_todays_date(server, tmp_path, served_breaks):
    def template(breaks):
        return DATED.replace("</s>", f"{{{{ {breaks!r} }}}}<|end|>")

    def script(call):
        breaks = "\n\n" if call.path == "/tokenize" else served_breaks
        ids = raw_tokenizer().apply_chat_template(call.body["messages"], chat_template=template(breaks))[
            "input_ids"
        ]
        return {"tokens": ids} if call.path == "/tokenize" else with_ids(ids)

    (tmp_path / "template").write_text(template("\n\n"))
    server.owner, server.script = "vllm", script
    assert set(server.run(small(), tokenizer=SMOL, chat_template=str(tmp_path / "template"))["status"]) == {
        "ok"
    }
