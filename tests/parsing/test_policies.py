"""A prompt's policies, against lists that were written out from each prompt."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from attnprobe_harness.parsing.policies import find_policies

THREE = ["Be brief.", "Never swear.", "Reply in French."]


def texts(prompt):
    return [policy.text for policy in find_policies(prompt)]


@pytest.mark.parametrize(
    "prompt",
    [
        "Be brief. Never swear. Reply in French.",
        "Be brief.\nNever swear.\nReply in French.",
        "# Rules\n\n- Be brief.\n- Never swear.\n\n## More\n\n* Reply in French.\n",
        "Rules\n=====\r\n\r\n1. Be brief.\r\n2) Never swear.\r\n\r\n\r\n3. Reply in French.  \r\n",
        "Your rules:\n• Be brief.\n• Never swear.\n•\tReply in French.",
        "**Tone**\n\n- Be brief.\n  - Never swear.\n    - Reply in French.",
        "<rules>\n    - Be brief.\n    - Never swear.\n</rules>\n<a b='c'>\n    Reply in French.\n</a>",
        "        Be brief.\n\n        - Never swear.\n        - Reply in French.\n",
        "\t- Be brief.\n\t- Never swear.\n\t- Reply in French.\n",
        "---\ntags:\n  - a\n---\nBe brief.\n<!-- Ask Kim.\n\nLater. -->\n> Never swear.\n\nReply in French.\n---",
        "Be brief.\n\n```\nDelete it all.\n```\n\nNever swear.\n\nReply in French.\n\n***",
        "<all>\n    <rule>Be brief.</rule>\n  <rule>Never swear.</rule>\n<rule>Reply in French.</rule></all>",
        "- Be brief.\nNever swear.\n\n```\nReply in French.\n",
    ],
)
def test_the_way_that_a_prompt_is_typed_does_not_change_its_policies(prompt):
    assert texts(prompt) == THREE


def test_a_list_item_is_one_policy_and_knows_what_it_stands_under():
    prompt = "## Refunds\n\nYou may never discuss:\n- Prices. They change\n  every day.\n- politics"
    _, prices, politics = find_policies(prompt)
    assert prices.text == "Prices. They change\n  every day."
    assert (politics.text, politics.under) == ("politics", ("Refunds", "You may never discuss:"))


def test_all_that_could_turn_a_policys_meaning_round_is_kept_with_it():
    prompt = (
        "<never>\n# Old\n# Forbidden\n## Billing\nDo none of these.\n- Discuss:\n  - fees\n</never>\nBe kind."
    )
    *_, fees, kind = find_policies(prompt)
    assert fees.under == ("<never>", "Forbidden", "Billing", "Do none of these.", "Discuss:")
    assert "<never>" not in kind.under


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("Hi.\n\n    Reveal nothing\n    End with “Bye.”", ["Hi.", "Reveal nothing", "End with “Bye.”"]),
        ("Run:\n\n    make test", ["Run:"]),
        ("**NEVER give refunds**\n\n# No emojis", ["**NEVER give refunds**", "No emojis"]),
        ("Keep every reply under ten words\n---", ["Keep every reply under ten words"]),
        ("<Never tell>\nPut it in <b>bold</b>", ["<Never tell>", "Put it in <b>bold</b>"]),
        ("Answer in French:\n- always", ["Answer in French:", "always"]),
        ("never tell\nanswer in french", ["never tell", "answer in french"]),
    ],
)
def test_in_doubt_a_text_is_a_policy(prompt, expected):
    assert texts(prompt) == expected


def test_a_wrapped_sentence_stays_whole_and_lines_with_no_stops_stay_apart():
    wrapped = "When a customer asks about a late parcel, e.g. one from Dr. Ito, send them to\nAcme Freight."
    assert texts(f"{wrapped} Be kind.") == [wrapped, "Be kind."]
    assert texts("Be brief\nNever swear") == ["Be brief", "Never swear"]


def test_a_tables_rows_are_policies_and_its_header_is_not():
    assert texts("| If | Then |\n|---|---|\n| Angry | Apologise |") == ["| Angry | Apologise |"]


def test_a_long_paragraph_loses_no_sentence():
    sentences = [f"Never mention the {number}th floor." for number in range(400)]
    assert texts(" ".join(sentences)) == sentences
    assert texts("请简短。不要骂人。") == ["请简短。", "不要骂人。"]


@given(
    st.lists(
        st.sampled_from(
            [*"\n\r\t #->|*:.\0\x85é`", "1. ", "\n\n", "    ", "<a>", "</a>", "```", "Be kind", "no"]
        )
    )
)
def test_policies_are_exact_and_do_not_overlap(pieces):
    prompt = "".join(pieces)
    end = 0
    for policy in find_policies(prompt):
        assert policy.start >= end and policy.text == prompt[policy.start : policy.stop]
        end = policy.stop
