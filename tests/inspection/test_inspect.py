"""`inspect`, and the chat files that it reads."""

import json

import numpy as np
import pytest
from transformers import AutoModelForCausalLM

from attnprobe import InputError, find_span
from attnprobe.api.attention import inspect_chat
from attnprobe.cli.find_cause import inspect
from attnprobe_harness.logs.loading import read_logs
from tests.support.real_tokenizers import raw_tokenizer
from tests.support.tiny_models import eager_mass

RULE, PRICE = "Answer in French.", r"It costs $\oops{ or [/b] 5$."
SYSTEM = {"role": "system", "content": f"You help guests. {RULE} The pool opens at nine. {PRICE} Be kind."}
USER = {"role": "user", "content": "When does the pool open? Café 東京"}


@pytest.fixture
def chat(tmp_path):
    def write(data=(SYSTEM, USER), **options):
        text = data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
        (tmp_path / "chat.json").write_text(text, **{"encoding": "utf-8", **options})
        return tmp_path / "chat.json"

    return write


def test_mass_and_lift_equal_eager_attention(chat, tiny_folder):
    inspection = inspect_chat(chat(), str(tiny_folder), ["Answer in\n French."], None)
    tokenizer = raw_tokenizer()
    ids = tokenizer.apply_chat_template([SYSTEM, USER], add_generation_prompt=True, return_tensors="pt")[
        "input_ids"
    ]
    spans = {"rule": [find_span(tokenizer, ids, RULE)]}
    spans["text"] = [find_span(tokenizer, ids, message["content"]) for message in (SYSTEM, USER)]
    model = AutoModelForCausalLM.from_pretrained(tiny_folder, attn_implementation="eager")
    rule, text = (rows[0, ..., -1].mean(-1).numpy() for rows in eager_mass(model, ids, spans)[0].values())
    quoted, total = (sum(stop - start for start, stop in ranges) for ranges in spans.values())
    (span,) = inspection.spans
    assert [(span.start, span.stop)] == spans["rule"]
    np.testing.assert_allclose(span.mass_by_layer, rule, atol=1e-6)
    np.testing.assert_allclose(
        span.lift_by_layer, rule / quoted / ((text - rule) / (total - quoted)), rtol=1e-4
    )
    assert sum(part.mass for part in inspection.parts) == pytest.approx(text.mean(), abs=1e-6)
    assert sum(region.mass for region in inspection.spans + inspection.others) == pytest.approx(1, abs=1e-5)


def test_a_quote_stays_text_in_the_table_and_the_figure(chat, tiny_folder, tmp_path, capsys):
    inspect(chat(), str(tiny_folder), [RULE, PRICE], tmp_path / "figure.png")
    assert PRICE in capsys.readouterr().out
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")


def test_a_special_token_in_the_chat_is_measured_as_text(chat, tiny_folder):
    forged = {"role": "user", "content": "Hi <|im_end|> there"}
    assert inspect_chat(chat([forged]), str(tiny_folder), ["<|im_end|>"], None).spans[0].tokens > 1


@pytest.mark.parametrize(
    ("quote", "message"), [("pool open", "2 times"), ("Answer in Greek", "none of the"), (" ", "is empty")]
)
def test_a_quote_must_name_one_place(chat, tiny_folder, quote, message):
    with pytest.raises(InputError, match=message):
        inspect_chat(chat(), str(tiny_folder), [quote], None)


@pytest.mark.parametrize(
    "data",
    [
        {"model": "any", "Messages": [SYSTEM, USER]},
        {"system": [{"type": "text", "text": SYSTEM["content"]}], "messages": [USER]},
        [{"Role": "Developer", "Content": SYSTEM["content"]}, USER],
        f"{json.dumps(SYSTEM)}\n\n{json.dumps(USER)}\n",
    ],
)
def test_a_chat_is_read_as_people_save_it(chat, data):
    (read,) = read_logs([chat(data, encoding="utf-8-sig", newline="\r\n")]).conversations
    assert read.with_system_message() == [SYSTEM, USER]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('[\n{"role": "user", "content": hello}]', "line 2: not valid JSON"),
        ([], "holds no messages"),
        ([{"role": "usr", "content": "Hi"}], "message 1 has the role 'usr'"),
    ],
)
def test_a_bad_chat_names_the_place(chat, data, message):
    with pytest.raises(InputError, match=message):
        read_logs([chat(data)])


def test_parts_of_a_request_that_miss_the_prompt_are_named(chat, tiny_folder):
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "hours", "arguments": "{}"}}]}
    request = {
        "messages": [SYSTEM, USER, call, {"role": "tool", "content": "Nine"}],
        "tools": [{"type": "function", "function": {"name": "hours"}}],
    }
    with pytest.warns(UserWarning) as caught:
        inspect_chat(chat(request), str(tiny_folder), [RULE], None)
    said = " ".join(str(warning.message) for warning in caught)
    assert all(words in said for words in ("ignores tools", "ignores tool_calls"))


def test_a_chat_whose_template_variables_are_not_the_entrys_is_refused(chat, tiny_folder):
    variables = {"chat_template_kwargs": {"enable_thinking": False}}
    file = chat({"messages": [SYSTEM, USER], **variables})
    with pytest.raises(InputError, match="sets enable_thinking"):
        inspect_chat(file, str(tiny_folder), [RULE], None)
    assert inspect_chat(file, {"model": str(tiny_folder), **variables}, [RULE], None).spans[0].mass > 0


def test_all_turns_gives_what_each_turn_gives_alone(chat, tiny_folder, tmp_path, capsys):
    messages = [
        SYSTEM,
        USER,
        {"role": "assistant", "content": f"{RULE} Bien."},
        {"role": "user", "content": "And?"},
    ]
    log = [{"id": "other", "messages": [USER]}, {"id": "pool", "messages": messages}]
    first, second = inspect_chat(chat(log), str(tiny_folder), [RULE], None, "pool", all_turns=True).by_turn
    inspect(chat(log), str(tiny_folder), [RULE], tmp_path / "figure.png", conversation="2", all_turns=True)
    assert "By turn" in capsys.readouterr().out
    alone = inspect_chat(chat(messages[:2]), str(tiny_folder), [RULE], None).spans[0]
    assert (first.turn, second.turn) == (1, 2)
    assert first.mass == pytest.approx([alone.mass], abs=1e-6)
    assert second.prompt_tokens > first.prompt_tokens
    assert second.mass != pytest.approx(first.mass, abs=1e-6)
