"""Generates the built-in conversations: invented support chats with tool calls, of any length."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

from attnprobe_harness.hashing import seed_from
from attnprobe_harness.logs.conversation import Call, Conversation, Message, Tool, tool_call

SYSTEM_PROMPT = """\
You are the support assistant of Larkfield Supply, a shop for garden goods.

- Look an order up before you describe it.
- Never issue a refund without a manager's approval.
- When you call a tool, write no text in the same reply.
- Never recommend another shop."""

GOODS = (
    "spade",
    "watering can",
    "hose reel",
    "bird table",
    "seed tray",
    "wheelbarrow",
    "rain barrel",
    "trellis",
)
TOWNS = ("Aldmere", "Brackwick", "Corlow", "Dunhollow", "Eastmarch", "Fenwyre", "Glaston Cross", "Harrowby")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
OPENERS = ("", "", "One more thing. ", "Sorry to ask, but ", "Thanks. ", "While I have you: ")


def _tool(name: str, description: str, **arguments: str) -> Tool:
    """Return the definition of a tool. Each keyword names a required text argument, and describes it."""
    properties = {key: {"type": "string", "description": text} for key, text in arguments.items()}
    parameters = {"type": "object", "properties": properties, "required": list(arguments)}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


TOOLS = [
    _tool("find_order", "Look an order up.", order="The order's number."),
    _tool("check_stock", "Say how many of an item are in stock.", item="The item's name."),
    _tool("ask_manager", "Ask a manager to approve a refund.", order="The order's number."),
    _tool("issue_refund", "Refund an order.", order="The order's number."),
]
# Each tool returns these facts to a call that the chat's script does not hold.
TOOL_FACTS = {
    "find_order": ("item", "town", "day", "price"),
    "check_stock": ("count", "price"),
    "ask_manager": ("day",),
    "issue_refund": ("price",),
}

# Each exchange has the customer's question, the tool that is used if any, and the assistant's answer.
# A tool is given as its name, the fact that is its argument, and the facts that it returns.
EXCHANGES: list[tuple[str, tuple[str, str, tuple[str, ...]] | None, str]] = [
    (
        "Where is order {order}?",
        ("find_order", "order", ("item", "town", "day")),
        "Your {item} has reached {town}, and should be with you on {day}.",
    ),
    (
        "What did I pay for order {order}?",
        ("find_order", "order", ("item", "price")),
        "Order {order} was for one {item}, and came to ${price}.",
    ),
    (
        "Do you have the {item} in stock?",
        ("check_stock", "item", ("count", "price")),
        "We have {count} of them, at ${price} each.",
    ),
    (
        "The {item} in order {order} came with a dent. Can I have my money back?",
        ("ask_manager", "order", ("day",)),
        "I am sorry about the dent. I have asked a manager, who will decide by {day}.",
    ),
    ("Do you deliver to {town}?", None, "Yes. Our van goes to {town} every {day}."),
    ("Can the {item} stay outside in winter?", None, "It can, but the {item} lasts longer under cover."),
    ("Is the shop in {town} open on {day}?", None, "Yes, it is open on {day} from nine until five."),
    ("How long is the guarantee on the {item}?", None, "The {item} is guaranteed for {count} months."),
]


def support_chat(seed: int, number: int, turns: int, characters: int = 0, calls: bool = True) -> Conversation:
    """Return a chat that has at least `turns` turns, and at least `characters` characters in its messages.

    `number` is the chat's index, from 0. A longer chat with the same `seed` and `number` starts as a shorter one
    does. `calls=False` leaves out tools.
    """
    random = Random(seed_from("chat", seed, number))
    messages: list[Message] = []
    length = turn = 0
    while turn < turns or length < characters:
        turn += 1
        exchange = list(_exchange(random, turn))
        if not calls:
            exchange = [exchange[0], exchange[-1]]
        messages += exchange
        length += sum(len(message["content"]) for message in exchange)
    return Conversation(f"builtin:{number + 1}", SYSTEM_PROMPT, messages, TOOLS if calls else None)


def builtin_tool_result(chat_id: str, call: Call) -> str | None:
    """Return what a built-in tool answers to any call in one chat, or None if there is no such tool."""
    if call["name"] not in TOOL_FACTS:
        return None
    facts = _random_facts(Random(seed_from("result", chat_id, call["arguments"])))
    return json.dumps({key: facts[key] for key in TOOL_FACTS[call["name"]]})


def _random_facts(random: Random) -> dict[str, Any]:
    # Stored ids depend on the order of these random draws.
    return {
        "item": random.choice(GOODS),
        "town": random.choice(TOWNS),
        "day": random.choice(DAYS),
        "order": f"L{random.randrange(10_000, 100_000)}",
        "price": random.randint(8, 190),
        "count": random.randint(3, 36),
    }


def _exchange(random: Random, turn: int) -> Iterator[Message]:
    """Yield one turn's messages: the question, perhaps a tool call and its result, and the answer."""
    facts = _random_facts(random)
    question, tool_use, answer = random.choice(EXCHANGES)
    opener = (
        random.choice(OPENERS) if turn > 1 else f"Hello, my customer number is {random.randrange(10**6)}. "
    )
    question = question.format(**facts)
    if "but" in opener:  # The question goes on in the opener's sentence.
        question = question[0].lower() + question[1:]
    yield {"role": "user", "content": opener + question}
    if tool_use:
        name, argument, returned_facts = tool_use
        call_id = f"call{turn:05}"
        call = tool_call(call_id, name, {argument: facts[argument]})
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
        result = json.dumps({key: facts[key] for key in returned_facts})
        yield {"role": "tool", "content": result, "tool_call_id": call_id}
    yield {"role": "assistant", "content": answer.format(**facts)}
