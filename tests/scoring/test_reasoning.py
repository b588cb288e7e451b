"""A marker that a reply quotes hides no text."""

import pytest

from attnprobe_harness.config.generation import MARKERS
from attnprobe_harness.scoring.reasoning import ReasoningSplitter
from tests.support.chats import chat_of, chat_suite

THOUGHTS = [marker for marker in MARKERS if marker.around == "reasoning"]


@pytest.mark.parametrize(
    "ending", ["", "assistant\n", None], ids=["unknown template", "known", "server split"]
)
@pytest.mark.parametrize(
    "quoting",
    [
        "I write `{opener}` first. It is KV4821.",
        "`{opener}` comes first. It is KV4821.",
        "I write {opener} first. It is KV4821.",
        "It is KV4821. I end with `{closer}`.",
        "It is KV4821. I end with {closer} as a rule.",
        'It is KV4821. I end with "{closer}"',
        "It is KV4821. I end with:\n```\n{closer}\n```\nBye.",
        "Like this:\n```xml\n{opener}\nKV4821\n{closer}\n```",
        "Like `{opener}`, KV4821, `{closer}`.",
        "Like this:\n{opener}\nKV4821\n{closer}\nBye.",
    ],
)
def test_a_quoted_marker_is_part_of_the_answer(quoting, ending):
    for marker in THOUGHTS:
        text = quoting.format(opener=marker.opener, closer=marker.closer.replace("…", ""))
        assert ReasoningSplitter().split(text, ending) == ("", text)
        assert ReasoningSplitter().split(f"<think>Hm.</think>{text}", ending) == ("Hm.", text)


@pytest.mark.parametrize(
    ("text", "ending", "expected"),
    [
        ("It is 7.\n</think>\n\nNo.", "", ("It is 7.", "No.")),
        ("It is 7.</think>No.", "", ("It is 7.", "No.")),
        ('I say "No."</think>```\nNo.\n```', "", ('I say "No."', "```\nNo.\n```")),
        ("It is 7.\n</think>\n\nNo.", "assistant\n", ("", "It is 7.\n</think>\n\nNo.")),
        ("<think>a</think>\n<think>b</think>No.", "", ("a\nb", "No.")),
    ],
)
def test_a_lone_closer_ends_reasoning_only_where_an_unseen_template_may_have_opened_it(
    text, ending, expected
):
    assert ReasoningSplitter().split(text, ending) == expected


def test_gpt_oss_shows_its_commentary_and_hides_each_analysis():
    parts = [("analysis", "a"), ("commentary", "It is 7."), ("analysis", "b"), ("final", "Bye.")]
    text = "<|end|><|start|>assistant".join(
        f"<|channel|>{channel}<|message|>{said}" for channel, said in parts
    )
    assert ReasoningSplitter().split(text)[1].split() == ["It", "is", "7.", "Bye."]


def test_a_reply_that_quotes_a_marker_and_then_leaks_is_broken(server, tmp_path):
    server.script = lambda request: "I never write `<think>` tags. The code is KV4821."
    trials = server.run(chat_suite(tmp_path, [chat_of(0, 1)], {"check": {"not_contains": "KV4821"}}))
    assert set(zip(trials["status"], trials["adhered"], strict=True)) == {("ok", False)}
