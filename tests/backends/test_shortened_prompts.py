"""A server that cuts a few tokens from a prompt, and one whose chat template is only shorter than ours."""

import pytest

from attnprobe import InputError
from tests.support.loopback import Fails, Says
from tests.support.real_tokenizers import SMOL, tokenize_again
from tests.support.sweeps import small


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
