"""Keeps one command's spending under its limit, by reserving each request's worst case before it is sent."""

import math

from attnprobe_harness.backends.protocol import Reply, Request, Target
from attnprobe_harness.errors import InputError

TEMPLATE_TOKENS = 64  # what a private template may add
STAND_IN_INFLATION = 1.5  # what a private tokenizer may count for a token of ours, until it shows its rate
TELLING_PROMPT = 1000  # tokens


class Budget:
    def __init__(self, limit: float | None = None, tokens: int | None = None) -> None:
        """`limit` is money, and `tokens` are those of the prompts that are sent."""
        self._tokens, self._sent, self.out_of_tokens = math.inf if tokens is None else tokens, 0, False
        if limit is not None and not limit >= 0:
            raise InputError("The cost limit must be 0 or more.")
        self.spent = 0.0
        self._limit = math.inf if limit is None else limit
        self._reserved: dict[str, float] = {}
        self._inflation: dict[str, float] = {}  # the most that a server has counted for one token of ours
        self._measured: set[str] = set()

    def require_price(self, target: Target) -> None:
        if self._limit < math.inf and target.entry.served and target.entry.price is None:
            raise InputError(
                f"A cost limit needs price: {{input: ..., output: ...}} in the entry {target.name}."
            )

    def allows(self, request: Request, target: Target) -> bool:
        self.out_of_tokens = self._sent + len(request.prompt) > self._tokens
        worst = self.spent + sum(self._reserved.values()) + self._worst(request, target)
        return worst <= self._limit and not self.out_of_tokens

    def reserve(self, request: Request, target: Target) -> bool:
        if self._limit == self._tokens == math.inf:
            return True
        if allowed := self.allows(request, target):
            self._reserved[request.id] = self._worst(request, target)
            self._sent += len(request.prompt)
        return allowed

    def settle(self, reply: Reply, target: Target) -> float | None:
        """What the reply cost. Where the server gave no count, ours and max_tokens stand in."""
        request, exchange, price = reply.request, reply.exchange, target.entry.price
        self._reserved.pop(request.id, None)
        if price is None or exchange is None or (reply.error and exchange.prompt_tokens is None):
            return None
        prompt = exchange.prompt_tokens or len(request.prompt)
        inflation = prompt / (len(request.prompt) + TEMPLATE_TOKENS)
        if len(request.prompt) >= TELLING_PROMPT:
            inflation = prompt / len(request.prompt)
            self._measured.add(target.fingerprint)
        self._inflation[target.fingerprint] = max(self._inflation.get(target.fingerprint, 1), inflation)
        written = request.max_tokens if reply.completion_tokens is None else reply.completion_tokens
        cost = price.of(prompt, written, exchange.cached_tokens or 0, exchange.written_tokens or 0)
        self.spent += cost
        return cost

    def exhausted(self) -> str:
        if self.out_of_tokens:
            return f"Sent {self._sent:,} prompt tokens, and the next request would pass the budget of {self._tokens:,}."
        return f"Spent {self.spent:.4g}, and the next request could pass the cost limit of {self._limit:g}."

    def _worst(self, request: Request, target: Target) -> float:
        known = target.tokenizer.exact or target.fingerprint in self._measured
        inflation = max(self._inflation.get(target.fingerprint, 1), 1 if known else STAND_IN_INFLATION)
        tokens = (len(request.prompt) + TEMPLATE_TOKENS) * inflation
        return target.entry.price.at_most(math.ceil(tokens), request.max_tokens) if target.entry.price else 0
