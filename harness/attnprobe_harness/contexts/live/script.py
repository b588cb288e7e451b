"""Reduces a logged conversation to its script, which is the part that does not depend on the assistant."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from attnprobe_harness.contexts.chats import Chat
from attnprobe_harness.logs.conversation import Conversation, Message

EMPTY_REPLY: Message = {"role": "assistant", "content": ""}


@dataclass(frozen=True, slots=True)
class ScriptedTurn:
    """One turn of a log, without the assistant's replies and the tools' results."""

    user_message: Message
    # The application put these system messages before the turn's first reply, and after it.
    before_reply: list[Message]
    after_reply: list[Message]
    gets_reply: bool  # It is false where the user wrote again, or left, before the assistant replied.


def scripted_turns(conversation: Conversation) -> list[ScriptedTurn]:
    """Return the conversation's turns. In a log that holds only the user's messages, each one gets a reply."""
    has_replies = any(turn and message["role"] == "assistant" for turn, _, message in conversation.turns())
    turns = []
    for turn, numbered in groupby(conversation.turns(), key=lambda item: item[0]):
        if not turn:
            continue
        user_message, *others = (message for _, _, message in numbered)
        roles = [message["role"] for message in others]
        first_reply = roles.index("assistant") if "assistant" in roles else len(others)
        scripted = ScriptedTurn(
            user_message,
            before_reply=list(_system_messages(others[:first_reply])),
            after_reply=list(_system_messages(others[first_reply:])),
            gets_reply="assistant" in roles or not has_replies,
        )
        turns.append(scripted)
    return turns


def opening_messages(conversation: Conversation) -> list[Message]:
    """Return the system messages before the user's first. A logged greeting is left out, as every logged reply is."""
    return list(_system_messages([message for turn, _, message in conversation.turns() if not turn]))


def with_empty_replies(chat: Chat) -> Chat:
    """Return the shortest conversation that the script allows, in which each turn has one empty reply."""
    messages = opening_messages(chat.conversation)
    for turn in scripted_turns(chat.conversation):
        reply = [EMPTY_REPLY] if turn.gets_reply else []
        messages += [turn.user_message, *turn.before_reply, *reply, *turn.after_reply]
    return with_messages(chat, messages)


def with_messages(chat: Chat, messages: list[Message]) -> Chat:
    """Return the chat with this very list as its messages, so that it grows as the list does."""
    return replace(chat, conversation=replace(chat.conversation, messages=messages))


def _system_messages(messages: list[Message]) -> Iterator[Message]:
    return (message for message in messages if message["role"] == "system")
