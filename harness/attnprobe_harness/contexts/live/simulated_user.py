"""Builds the request in which a second model writes the user's next message, with the logged user's goal."""

import json

from attnprobe_harness.backends.protocol import Request, Target
from attnprobe_harness.contexts.chats import how_many_fit
from attnprobe_harness.contexts.requests import content_hashes
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest, seed_from
from attnprobe_harness.logs.conversation import Conversation, Message
from attnprobe_harness.prompts.chat import with_system
from attnprobe_harness.prompts.prompt import Prompt, plain_prompt

USER_TOKENS = 256  # This is the user's max_tokens, unless its entry sets one.
INSTRUCTIONS = """\
You play a person who is chatting with an assistant. "your_goal" lists what this person wrote in another chat, and so \
shows what they want and what they know. "chat" is the present chat so far. Write the person's next message: react to \
what the assistant last said, and go on towards the same goal. Use only facts that are in "your_goal" or "chat". Never \
speak as the assistant. Reply with the message alone."""


def user_max_tokens(user: Target) -> int:
    return user.entry.max_tokens or USER_TOKENS


def user_request(user: Target, logged: Conversation, messages: list[Message], seed: int) -> Request:
    """Return the request for the message after `messages`. A chat that is too long loses its start."""
    goal = [message["content"] for message in logged.messages if message["role"] == "user"]
    # A user sees neither the system prompt nor the tools at work.
    chat = [
        {"you" if message["role"] == "user" else "assistant": message["content"]}
        for message in messages
        if message["role"] in ("user", "assistant") and message["content"]
    ]

    def prompt_with(last_messages: int) -> Prompt:
        task = json.dumps({"your_goal": goal, "chat": chat[-last_messages:]}, ensure_ascii=False, indent=1)
        question = {"role": "user", "content": user.tokenizer.escape_special_tokens(task)}
        return plain_prompt(user.tokenizer, with_system(user.tokenizer, INSTRUCTIONS, [question])[0])

    max_tokens = user_max_tokens(user)
    room = user.window - max_tokens
    fitting = how_many_fit(max(len(chat), 1), lambda index: len(prompt_with(index + 1)), room)
    if not fitting:
        raise InputError(
            f"The user's messages in {logged.id} do not fit the window of {user.name}, which is to play that user."
        )
    prompt = prompt_with(fitting)
    sampling = user.entry.sampling
    stop = (*user.entry.stop, *user.tokenizer.stop)
    settings = [user.fingerprint, max_tokens, sampling.as_data(), stop]
    sampling_seed = None if sampling.greedy else seed_from("user", seed, logged.id)
    request_id = digest("user", settings, content_hashes(prompt), sampling_seed)
    return Request(
        id=request_id,
        prompt=prompt,
        max_tokens=max_tokens,
        sampling=sampling,
        stop=stop,
        seed=sampling_seed,
        label=f"the user of {logged.id}",
        reply_key=request_id,
    )
