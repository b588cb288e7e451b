"""Carries out the interventions of a pack of requests, each on its own rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnprobe.attention.bias import LIMIT, KeyBias
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.moves import KeyMove
from attnprobe.attention.rotation import Rotation
from attnprobe.attention.spans import SpanTable
from attnprobe_harness.backends.protocol import Intervention, Request
from attnprobe_harness.prompts.prompt import Spans

Steer = Callable[[LayerCall], None]  # gives the call its bias


class Steerer:
    """`spans` are in the cache's slots. The requests of a pack hide the same span, or none."""

    def __init__(self, requests: Sequence[Request], spans: Spans, rotation: Callable[[], Rotation]) -> None:
        self._spans, self._plans = spans, [request.intervention or Intervention() for request in requests]
        # Learned now, since that takes a pass of its own.
        self._rotation = rotation() if any(plan.moved for plan in self._plans) else None
        self._ends = [len(request.prompt) for request in requests]
        hidden = requests[0].hidden
        self._hidden = hidden if hidden and spans[hidden] else None  # a pack leaves its tokens out instead
        # Those with a target come first. They must not overlap, and the others may.
        self._aimed = sorted({plan.span for plan in self._plans if plan.target is not None})
        self._columns = [
            *self._aimed,
            *sorted({plan.span for plan in self._plans if plan.bias} - {*self._aimed}),
        ]
        self._steered = SpanTable({name: spans[name] for name in self._columns})
        self._masked = SpanTable({self._hidden: spans[self._hidden]} if self._hidden else {})
        self._traced = SpanTable({"rule": spans["rule"]} if any(plan.traced for plan in self._plans) else {})
        self._layers: dict[int, int] = {}
        self._held: dict[int, Tensor] = {}  # by layer, each last row's bias: [1, heads, branches, spans]
        self._traces: dict[int, Tensor] = {}  # by layer: [heads, traced rows]
        self._traced_owners: list[int] = []

    def for_pass(self, owners: Sequence[int], positions: Sequence[int]) -> Steer | None:
        """For one forward pass, given each row's branch and its position in that branch's own sequence."""
        if not (self._columns or self._hidden or self._traced.ranges or self._rotation):
            return None
        rows = _Rows(self._plans, self._ends, self._columns, owners, positions)
        if rows.traced:
            self._traced_owners = [owners[row] for run in rows.traced for row in range(run.start, run.stop)]
        return partial(self._steer, rows)

    def for_context(self) -> Steer | None:
        """For a pass over rows that come before the questions, which only a hidden span changes."""
        return self._hide if self._hidden else None

    def trace(self, branch: int) -> NDArray[np.float32]:
        """The mass on the rule at each of the branch's question rows: [layers, heads, rows]."""
        own = [row for row, owner in enumerate(self._traced_owners) if owner == branch]
        return torch.stack([self._traces[layer][:, own].cpu() for layer in sorted(self._traces)]).numpy()

    def _steer(self, rows: "_Rows", call: LayerCall) -> None:
        keys, device = call.mask.keys, call.key.device
        index = self._layers.setdefault(call.layer, len(self._layers))
        if self._rotation:
            call.moves = [*self._moves(self._rotation, rows, call, index)]
        if self._hidden:
            self._hide(call)
        elif rows.steered:
            call.bias = self._bias(rows, call, index)
        if rows.traced:
            members = self._traced.members(keys, device)
            masses = [call.span_mass(run, members)[0, ..., 0] for run in rows.traced]
            self._traces[call.layer] = torch.cat(masses, dim=-1)

    def _moves(self, rotation: Rotation, rows: "_Rows", call: LayerCall, index: int) -> Iterator[KeyMove]:
        for number, (span, shift) in enumerate(rows.moved):
            readers = rows.tensor(call.key.device, "readers")[number, None]
            if rows.some_heads:
                readers = readers & rows.heads_of(call, index)
            yield from rotation.moves(call, self._spans[span], shift, readers, rows.first_reader)

    def _hide(self, call: LayerCall) -> None:
        members = self._masked.members(call.mask.keys, call.key.device)
        call.bias = KeyBias(members, members.new_full((1, 1, call.query.shape[2], 1), -LIMIT))

    def _bias(self, rows: "_Rows", call: LayerCall, index: int) -> KeyBias:
        device = call.key.device
        members, on = self._steered.members(call.mask.keys, device), partial(rows.tensor, device)
        amounts = on("fixed").repeat(1, call.query.shape[1], 1, 1)
        if rows.some_heads:
            amounts *= rows.heads_of(call, index)[..., None]
        done, aimed = 0, slice(len(self._aimed))
        for run in rows.targeted:
            targets = on("targets")[index, None, :, done : done + run.stop - run.start, aimed]
            amounts[:, :, run, aimed] += call.bias_to_reach(run, members[:, aimed], targets)
            done += run.stop - run.start
        if rows.ends_prompts:
            self._held[call.layer] = amounts[:, :, on("last")]
        amounts[:, :, on("replies")] = self._held[call.layer][:, :, on("repliers")]
        return KeyBias(members, amounts)


class _Rows:
    """What each row of one pass gets, worked out once for all layers."""

    def __init__(
        self,
        plans: Sequence[Intervention],
        ends: Sequence[int],
        columns: Sequence[str],
        owners: Sequence[int],
        positions: Sequence[int],
    ) -> None:
        fixed = np.zeros((len(owners), len(columns)), dtype=np.float32)
        last, replies, traced, targets = {}, [], [], {}
        self.moved = list(dict.fromkeys(plan.moved for plan in plans if plan.moved))
        readers = np.zeros((len(self.moved), len(owners)), dtype=bool)
        for row, (owner, position) in enumerate(zip(owners, positions, strict=True)):
            if (offset := position - ends[owner]) < -max(plans[owner].rows, 1):
                continue
            if moved := plans[owner].moved:
                readers[self.moved.index(moved), row] = True
            if offset >= 0:
                replies.append(row)
                continue
            plan = plans[owner]
            if offset == -1:
                last[owner] = row
            if plan.traced:
                traced.append(row)
            if plan.bias:
                fixed[row, columns.index(plan.span)] = max(plan.bias, -LIMIT)
            if plan.target is not None:
                targets[row] = np.full((*plan.target.shape[:2], len(columns)), np.nan, dtype=np.float32)
                targets[row][..., columns.index(plan.span)] = plan.target[..., offset]
        self.ends_prompts, self.first_reader = bool(last), int(readers.any(axis=0).argmax())
        self._heads, self._owners = [plan.heads for plan in plans], list(owners)
        self.some_heads = any(heads is not None for heads in self._heads)
        self.steered = bool(columns and (last or replies))
        self.traced, self.targeted = _runs(traced), _runs(targets)
        self._arrays = {
            "fixed": fixed,
            "readers": readers,
            "last": np.array([last[owner] for owner in sorted(last)], dtype=np.int64),
            "replies": np.array(replies, dtype=np.int64),
            "repliers": np.array([owners[row] for row in replies], dtype=np.int64),
            **({"targets": np.stack(list(targets.values()), axis=2)} if targets else {}),
        }
        self._tensors: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)

    def heads_of(self, call: LayerCall, index: int) -> Tensor:
        """Which heads of the attention layer with that `index` each row's plan acts in: [heads, rows]."""
        chosen = np.ones((call.query.shape[1], len(self._heads)), dtype=bool)
        for owner, heads in enumerate(self._heads):
            if heads is not None:
                chosen[:, owner] = False
                chosen[[head for layer, head in heads if layer == index], owner] = True
        return torch.from_numpy(chosen[:, self._owners]).to(call.key.device)

    def tensor(self, device: torch.device, name: str) -> Tensor:
        if name not in self._tensors[device]:
            self._tensors[device][name] = torch.from_numpy(self._arrays[name]).to(device)
        return self._tensors[device][name]


def _runs(rows: Iterable[int]) -> list[slice]:
    runs: list[slice] = []
    for row in rows:
        start = runs.pop().start if runs and runs[-1].stop == row else row
        runs.append(slice(start, row + 1))
    return runs
