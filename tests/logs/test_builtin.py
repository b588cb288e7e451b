"""The built-in conversations."""

from attnprobe_harness.logs.builtin import support_chat
from attnprobe_harness.logs.conversation import calls_in


def test_a_longer_builtin_chat_starts_as_a_shorter_one_does():
    short, long = support_chat(0, 0, 5), support_chat(0, 0, 300)
    assert long.messages[: len(short.messages)] == short.messages != support_chat(1, 0, 5).messages
    assert max(turn for turn, *_ in long.turns()) == 300
    assert any(map(calls_in, long.messages))
