"""A `vllm serve` whose tokens are not ours. tests/integration runs the real one."""

import pytest

from attnprobe import InputError
from tests.support.loopback import Fails, Says, as_openai
from tests.support.real_tokenizers import DATED, SMOL, raw_tokenizer, tokenize_again
from tests.support.sweeps import small, stored_tables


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
