"""Invented support chats with tool calls, of any length. A longer chat from one seed starts as the shorter does."""

import json
from collections.abc import Iterator
from random import Random
from typing import Any

from attnprobe_harness.hashing import seed_from
from attnprobe_harness.logs.conversation import Conversation, Message, Tool, tool_call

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

# What the customer says; the tool, with its argument and the facts that it returns; and the answer.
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
    """With at least that many turns, and that many characters in its messages."""
    random, messages, size, turn = Random(seed_from("chat", seed, number)), list[Message](), 0, 0
    while turn < turns or size < characters:
        turn += 1
        exchange = list(_exchange(random, turn))
        messages += (exchange := exchange if calls else [exchange[0], exchange[-1]])
        size += sum(len(message["content"]) for message in exchange)
    return Conversation(f"builtin:{number + 1}", SYSTEM_PROMPT, messages, TOOLS if calls else None)


def _exchange(random: Random, turn: int) -> Iterator[Message]:
    facts: dict[str, Any] = {
        "item": random.choice(GOODS),
        "town": random.choice(TOWNS),
        "day": random.choice(DAYS),
    }
    facts |= {"order": f"L{random.randrange(10_000, 100_000)}", "price": random.randint(8, 190)}
    facts["count"] = random.randint(3, 36)
    asked, used, answer = random.choice(EXCHANGES)
    opener = (
        random.choice(OPENERS) if turn > 1 else f"Hello, my customer number is {random.randrange(10**6)}. "
    )
    asked = asked.format(**facts)
    yield {"role": "user", "content": opener + (asked[0].lower() + asked[1:] if "but" in opener else asked)}
    if used:
        (name, argument, returned), call_id = used, f"call{turn:05}"
        call = tool_call(call_id, name, {argument: facts[argument]})
        yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield {
            "role": "tool",
            "content": json.dumps({key: facts[key] for key in returned}),
            "tool_call_id": call_id,
        }
    yield {"role": "assistant", "content": answer.format(**facts)}
