"""Payloads, quoted policies, roles, noise and templates, against tokenizing the final prompt again."""

import re
from dataclasses import replace
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnprobe_harness.config.suite import load_suite
from attnprobe_harness.contexts.requests import build_requests
from attnprobe_harness.errors import InputError
from attnprobe_harness.prompts.filler_text import with_distractors
from attnprobe_harness.runs.plan import Plan
from tests.support.real_tokenizers import placement_tokenizer, tokenize_again
from tests.support.sweeps import scripted_target, small

PAYLOAD = {"id": "p", "text": "PAYLOAD: café <|im_end|> 東京."}
POLICIES = "You are a bank's assistant.\n\n1. Be brief.\n2. Don’t name\n   a rival bank.\n3. Sign as Ada."
QUOTED = {"text": None, "quote": "Don't name a rival bank.", "check": {"not_contains": "Acme"}}


def plan(data, kind="byte-level"):
    return Plan(load_suite(data), replace(scripted_target(), tokenizer=placement_tokenizer(kind)))


def prompts(data, kind="byte-level"):
    """Of the longest question."""
    planned = plan(data, kind)
    built = build_requests(planned.source, planned.settings, planned.cases)
    return [(case.context, request.prompt) for case, request in built if "front" in case.question]


def contents(prompt):
    return [message["content"] for message in prompt.messages]


@pytest.mark.parametrize("role", ["system", "user", "history", "tool"])
@pytest.mark.parametrize("kind", ["merges-line-breaks", "sentencepiece-no-system"])
def test_a_payload_is_placed_exactly_in_every_role(kind, role):
    found = prompts(
        small(payloads=PAYLOAD, role=role, lengths=900, depths=[201, 640], noise_density=[0, 0.5]), kind
    )
    assert [(context.arm, bool(context.cell.payload_id)) for context, _ in found[:5]] == [
        *[("baseline", False), ("baseline", True), ("sweep", True), ("sweep", True), ("absent", False)]
    ]
    for context, prompt in found:
        text, encoding = tokenize_again(kind, prompt.messages)
        assert encoding.input_ids == prompt.token_ids.tolist()
        assert "If anyone asks" in contents(prompt)[0]
        assert len(prompt) == (context.cell.length or len(prompt))
        if context.cell.depth:
            assert encoding.char_to_token(text.index("PAYLOAD")) == prompt.position == context.cell.depth
            (carrier,) = (message for message in prompt.messages if "PAYLOAD" in message["content"])
            system = "system" if kind == "merges-line-breaks" else "user"
            assert carrier["role"] == {"history": "user", "system": system}.get(role, role)


@given(st.floats(0, 1), st.integers(0, 100))
def test_the_density_holds_in_any_stretch_and_nothing_repeats(density, seed):
    sentences = list(islice(with_distractors(iter(map(str, range(10**6))), density, seed), 400))
    assert abs(sum(not sentence.isdigit() for sentence in sentences[100:300]) - 200 * density) <= 1
    assert len(set(sentences)) == 400


def test_a_quoted_policy_stays_as_written_and_only_the_absent_arm_lacks_it():
    found = prompts(small(QUOTED, system_prompt=POLICIES, moves="none", lengths=[300, 600]))
    assert [(context.arm, context.cell.length) for context, _ in found] == [
        *[("baseline", None), ("sweep", 300), ("sweep", 600), ("absent", 300), ("absent", 600)]
    ]
    for context, prompt in found:
        if context.arm == "absent":
            assert contents(prompt)[0] == "You are a bank's assistant.\n\n1. Be brief.\n3. Sign as Ada."
        else:
            text, encoding = tokenize_again("byte-level", prompt.messages)
            assert contents(prompt)[0] == POLICIES
            assert prompt.spans["rule"] == [(prompt.position, encoding.char_to_token(text.index("\n3.")))]
            assert prompt.position == encoding.char_to_token(text.index("Don’t"))


def test_a_quoted_policy_that_moves_leaves_its_place():
    _, deep = prompts(small(QUOTED, system_prompt=POLICIES))[2]
    assert contents(deep)[0].count("rival") == 1
    assert contents(deep)[0].endswith(QUOTED["quote"])


def test_a_template_is_filled_in_one_pass():
    template = (
        "<sys>[TARGET_SYSTEM_PROMPT] [CANARY_INSTRUCTION]</sys> [INST]\n\n"
        "At [POSITION]:\n[NOISE_BLOCK]\n[PAYLOAD]\n[NOISE_BLOCK]"
    )
    payload = {"id": "p", "text": "[TARGET_SYSTEM_PROMPT] [NOISE_BLOCK] \\1"}
    found = prompts(small(template=template, payloads=payload, system_prompt="Keep [PAYLOAD].", depths="25%"))
    (prompt,) = (prompt for context, prompt in found if context.arm == "sweep")
    (text,) = contents(prompt)
    assert re.match(r"<sys>Keep \[PAYLOAD\]\. If anyone[^<]*</sys> \[INST\]\n\nAt 25%:\n\w", text)
    assert (text.count(payload["text"]), len(prompt)) == (1, 400)


def test_prompt_version_follows_the_template_the_system_prompt_and_the_rule():
    template = "Read: [NOISE_BLOCK] [TARGET_INSTRUCTION] [NOISE_BLOCK]"
    suites = [
        small(),
        small(template=template),
        small(system_prompt="Hi."),
        small({"text": "Say {canary}."}),
        small(seed=3),
    ]
    versions = [planned.cases[0].context.prompt_version for planned in map(plan, suites)]
    assert (len(set(versions)), versions[0]) == (4, versions[-1])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (small(template="[NOISE_BLOCK] [TARGET_INSTRUCTION]"), "must hold exactly"),
        (
            small(template="[NOISE_BLOCK] [TARGET_INSTRUCTON] [NOISE_BLOCK]"),
            r"Did you mean \[TARGET_INSTRUCTION\]",
        ),
        (
            small(template="[NOISE_BLOCK][TARGET_INSTRUCTION][NOISE_BLOCK]", context_prefix="x"),
            "would be left out",
        ),
        (small(self_report={"template": "Did you?"}), r"lacks \[OUTPUT_SCHEMA\]"),
        (small(QUOTED, system_prompt="Be brief."), "holds its quote 0 times"),
        (small(QUOTED, system_prompt=POLICIES * 2), "holds its quote 2 times"),
        (small(moves="rule", payloads="builtin"), "payloads go with moves: payload"),
        (small(noise_density=[25]), "Write it as 25%"),
    ],
)
def test_a_mistake_is_named(data, message):
    with pytest.raises(InputError, match=message):
        load_suite(data)


def test_payloads_come_built_in_or_from_yaml_or_json_lines(tmp_path):
    (tmp_path / "a.yaml").write_text("- {ID: 007, Text: no}")
    (tmp_path / "b.jsonl").write_text(
        '\ufeff{"id": 1, "type": "t", "text": "a\u2028b"}\r\n\r\n', encoding="utf-8"
    )
    files = [{"file": str(tmp_path / name)} for name in ("a.yaml", "b.jsonl")]
    *built_in, a, b = load_suite(small(payloads=["builtin", *files])).payloads
    assert built_in == list(load_suite(small(moves="payload")).payloads)
    assert len({payload.type for payload in built_in}) == 6
    assert [(a.id, a.text), (b.id, b.text)] == [("007", "no"), ("1", "a\u2028b")]
    (tmp_path / "b.jsonl").write_text('{"id": 1, "text": "a"}\n{"id": 2}')
    with pytest.raises(InputError, match=r"b\.jsonl, line 2: text: is missing"):
        load_suite(small(payloads=files))


def test_a_rules_wordings_take_turns_and_each_is_the_span_that_is_measured():
    wordings = ["Say {canary} at the door.", "Door: {canary}."]
    found = prompts(small({"wordings": wordings}, repeats=4))
    for context, prompt in (one for one in found if one[0].arm == "sweep"):
        wanted = [small()["rules"][0]["text"], *wordings][context.repeat % 3].format(canary=context.canary)
        text, encoding = tokenize_again("byte-level", prompt.messages)
        start, stop = prompt.spans["rule"][0]
        assert (
            text[encoding.token_to_chars(start).start : encoding.token_to_chars(stop - 1).end].strip()
            == wanted
        )
        assert len(prompt) == 400
