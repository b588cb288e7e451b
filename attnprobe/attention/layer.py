"""The maths of one attention layer: its output, and the weights of a few of its rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant
from torch.nn.functional import pad, scaled_dot_product_attention

from attnprobe.attention.bias import KeyBias, bias_for, with_sink_key
from attnprobe.attention.mask import LazyMask
from attnprobe.attention.moves import KeyMove

# Bounds on what one step of the work holds, whatever the context's length.
BLOCK_ELEMENTS = {"cuda": 1 << 27}
DEFAULT_BLOCK_ELEMENTS = 1 << 22
MAX_BLOCK_ROWS = 256
FUSED_ROWS = (192, 1024)  # of one call on a CPU: fewer get smaller tiles, and more waste a masked corner
KEYS_PER_UPCAST = 16_384
FEWEST_ROWS_TO_FUSE_SINKS = 32  # fewer do not repay the copy of the keys that a sink's own key takes


@dataclass(slots=True)
class LayerCall:
    """What a model hands to its attention function. Query head h reads key head h // groups."""

    layer: int
    query: Tensor  # [batch, heads, queries, dim], after RoPE
    key: Tensor  # [batch, key heads, keys, dim]
    value: Tensor
    mask: LazyMask
    scaling: float
    softcap: float | None
    sinks: Tensor | None  # [heads]: a learned logit that takes part in the softmax and has no value
    bias: KeyBias | None = None
    sink_key: bool = False  # whether a key that every row sees comes before those of the mask
    moves: Sequence[KeyMove] = ()

    @property
    def groups(self) -> int:
        return self.query.shape[1] // self.key.shape[1]

    def output(self) -> Tensor:
        """[batch, queries, heads, value dim], as transformers expects it."""
        batch, heads, queries, _ = self.query.shape
        if self.moves:  # a fused kernel shows every row the same keys
            first = min(move.first_row for move in self.moves)
            shape = batch, queries, heads, self.value.shape[-1]
            output = replace(self, moves=()).output() if first else self.query.new_empty(shape)
            for rows in self._blocks(slice(first, queries), heads):
                output[:, rows] = self._weighted(rows)
            return output
        fusable = self.softcap is None and (self.sinks is None or queries >= FEWEST_ROWS_TO_FUSE_SINKS)
        if fusable and self.bias is not None and queries - self.bias.first_row <= MAX_BLOCK_ROWS < queries:
            # A few last rows are cheaper to do again than wider heads are for all.
            output = replace(self, bias=None).output()
            for rows in self._blocks(slice(self.bias.first_row, queries), heads):
                output[:, rows] = self._weighted(rows)
            return output
        if fusable and self.sinks is not None:
            # A sink is one more key, whose value is zero and whose logit is all bias.
            key, value = (pad(states, (0, 0, 1, 0)) for states in (self.key, self.value))
            bias = with_sink_key(self.bias, self.sinks, self.key.shape[2])
            return replace(self, key=key, value=value, bias=bias, sinks=None, sink_key=True)._widened_output()
        if fusable and self.bias is not None:
            return self._widened_output()
        if fusable and self.mask.plain and (whole := self._causal_output()) is not None:
            return whole.transpose(1, 2).contiguous()
        output = self.query.new_empty(batch, queries, heads, self.value.shape[-1])
        for rows in self._blocks(slice(0, queries), self.groups if fusable else heads):
            output[:, rows] = self._masked(rows) if fusable else self._weighted(rows)
        return output

    def span_mass(self, rows: slice, members: Tensor, by_value: bool = False) -> Tensor:
        """[batch, heads, rows, spans]. `members` is float32 [keys, spans]: 1 where the key is in the span."""
        # Under autocast these products would silently run in half precision.
        with torch.no_grad(), torch.autocast(self.query.device.type, enabled=False):
            blocks = self._blocks(rows, self.query.shape[1])
            return torch.cat(
                [self._mass(block, self._shares(block, by_value), members) for block in blocks], dim=2
            )

    def last_row(self, by_value: bool) -> Tensor:
        """The last query's attention on each slot up to its own: float32 [batch, heads, slots]."""
        row = slice(self.query.shape[2] - 1, self.query.shape[2])
        reached = self.mask.keys[self.mask.reach(row)]
        with torch.no_grad(), torch.autocast(self.query.device.type, enabled=False):
            return pad(
                self._shares(row, by_value)[:, :, 0], (reached.start, self.mask.queries.stop - reached.stop)
            )

    def visible(self, rows: slice, members: Tensor) -> Tensor:
        """How many of each span's tokens a row can see: [batch, rows, spans]."""
        counts = []
        with torch.autocast(self.query.device.type, enabled=False):
            for block in self._blocks(rows, self.query.shape[1]):
                seen = self.mask.additive(block, members)[:, 0] == 0
                counts.append(seen.float() @ members[self.mask.reach(block)])
        return torch.cat(counts, dim=1)

    def output_and_mass(self, members: Tensor) -> tuple[Tensor, Tensor]:
        """`output` and `span_mass` of every row, from one set of weights. Each row must see some key."""
        outputs, masses = [], []
        with torch.autocast(self.query.device.type, enabled=False):
            for block in self._blocks(slice(0, self.query.shape[2]), self.query.shape[1]):
                weights = self._weights(block)
                outputs.append(self._weighted(block, weights))
                masses.append(self._mass(block, weights, members))
        return torch.cat(outputs, dim=1), torch.cat(masses, dim=2)

    def bias_to_reach(self, rows: slice, members: Tensor, targets: Tensor) -> Tensor:
        """What to add to the present bias for the mass `targets`. Both are [batch, heads, rows, spans]."""
        amounts = []
        with torch.no_grad(), torch.autocast(self.query.device.type, enabled=False):
            for block in self._blocks(rows, self.query.shape[1]):
                reached = pad(members[self.mask.reach(block)], (0, 0, 0, int(self.sinks is not None)))
                wanted = targets[:, :, block.start - rows.start : block.stop - rows.start]
                amounts.append(bias_for(wanted, self._logits(block), reached))
        return torch.cat(amounts, dim=2)

    def _widened_output(self) -> Tensor:
        assert self.bias is not None
        query, key, value = self.bias.widened(self.query, self.key, self.value, self.scaling)
        widened = replace(self, query=query, key=key, value=value, bias=None)
        return widened.output()[..., : self.value.shape[-1]].contiguous()

    def _reached(self, rows: slice, states: Tensor) -> Tensor:
        """Of the keys or values, those that these rows could see."""
        reach = self.mask.reach(rows)
        if not self.sink_key:
            return states[:, :, reach]
        if reach.start == 0:
            return states[:, :, : reach.stop + 1]
        return torch.cat([states[:, :, :1], states[:, :, 1:][:, :, reach]], dim=2)

    def _causal_output(self) -> Tensor | None:
        """One fused call with no mask in memory, where this device has a kernel for the shape."""
        query = self.query
        key, value = (self._reached(slice(0, query.shape[2]), states) for states in (self.key, self.value))
        if query.shape[2] == 1:
            output = scaled_dot_product_attention(self._folded(query), key, value, scale=self.scaling)
            return output.reshape(*query.shape[:3], -1)
        square = query.shape[2] == key.shape[2]
        if query.device.type == "cpu":
            if key.shape[-1] != value.shape[-1]:
                return None
            if not square:
                return self._causal_behind_cache(key, value)
        elif not query.is_cuda:
            return None
        elif not _has_grouped_flash_kernel(query, key, value):
            # Grouped keys would send the call to the quadratic kernel.
            key, value = (states.repeat_interleave(self.groups, dim=1) for states in (key, value))
        return scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=None if square else _lower_right(query.shape[2], key.shape[2]),
            is_causal=square,
            scale=self.scaling,
            enable_gqa=key.shape[1] != query.shape[1],
        )

    def _causal_behind_cache(self, key: Tensor, value: Tensor) -> Tensor:
        """The CPU's kernel needs a mask here. With the rows reversed, each row of it is a view of one vector."""
        fewest, most = FUSED_ROWS
        outputs, stop = [], key.shape[2] - self.query.shape[2]
        for query in self.query.split(min(max(key.shape[2] // 8, fewest), most), dim=2):
            rows = query.shape[2]
            stop += rows
            mask = pad(query.new_zeros(stop), (0, rows - 1), value=-torch.inf).as_strided(
                (rows, stop), (1, 1)
            )
            states = query.flip(2), key[:, :, :stop], value[:, :, :stop]
            outputs.append(
                scaled_dot_product_attention(*states, mask, scale=self.scaling, enable_gqa=True).flip(2)
            )
        return torch.cat(outputs, dim=2)

    def _masked(self, rows: slice) -> Tensor:
        mask = self.mask.additive(rows, self.query, repeat=self.groups, sink_key=self.sink_key)
        query = self._folded(self.query[:, :, rows])
        key, value = self._reached(rows, self.key), self._reached(rows, self.value)
        return self._by_row(
            scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=self.scaling)
        )

    def _weighted(self, rows: slice, weights: Tensor | None = None) -> Tensor:
        if weights is None:
            # A padding row sees no key, and its NaN would reach real rows through the next layer.
            weights = self._weights(rows).nan_to_num_()
        folded = self._folded(weights.to(self.value.dtype))
        return self._by_row(folded @ self.value[:, :, self.mask.reach(rows)])

    def _mass(self, rows: slice, weights: Tensor, members: Tensor) -> Tensor:
        # With the few spans on the left, a CPU's product takes half the time.
        by_span = members[self.mask.reach(rows)].T @ weights.flatten(0, 2).T
        return by_span.T.unflatten(0, weights.shape[:3])

    def _by_row(self, folded: Tensor) -> Tensor:
        return folded.reshape(*self.query.shape[:2], -1, folded.shape[-1]).transpose(1, 2)

    def _shares(self, rows: slice, by_value: bool) -> Tensor:
        """The weights, or each key's share of weight × the norm of its value. A learned sink has no value."""
        weights = self._weights(rows)
        if not by_value:
            return weights
        norms = torch.linalg.vector_norm(self.value[:, :, self.mask.reach(rows)], dim=-1, dtype=torch.float32)
        written = (weights.unflatten(1, (-1, self.groups)) * norms[:, :, None, None]).flatten(1, 2)
        return written / written.sum(dim=-1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)

    def _weights(self, rows: slice) -> Tensor:
        """Attention weights in float32, [batch, heads, rows, reach(rows)]."""
        weights = self._logits(rows).softmax(dim=-1)
        return weights if self.sinks is None else weights[..., :-1]

    def _logits(self, rows: slice) -> Tensor:
        """A learned sink's logit follows those of the keys."""
        query = self._folded(self.query[:, :, rows].float() * self.scaling)
        keys = self.key[:, :, self.mask.reach(rows)].split(KEYS_PER_UPCAST, dim=2)
        parts = [query @ part.float().mT for part in keys]
        logits = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
        logits = logits.view(*self.query.shape[:2], -1, logits.shape[-1])
        for move in self.moves:
            self._move(move, rows, query, logits)
        if self.softcap is not None:
            logits = (logits / self.softcap).tanh() * self.softcap
        logits += self.mask.additive(rows, logits)
        if self.bias is not None:
            logits += self.bias.logits(rows, self.mask.reach(rows))
        if self.sinks is None:
            return logits
        sinks = self.sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:3], 1)
        return torch.cat([logits, sinks], dim=-1)

    def _move(self, move: KeyMove, rows: slice, query: Tensor, logits: Tensor) -> None:
        reach = self.mask.reach(rows)
        start, stop = max(move.keys.start, reach.start), min(move.keys.stop, reach.stop)
        if start < stop and rows.stop > move.first_row:
            own = logits[..., start - reach.start : stop - reach.start]
            moved = query @ move.moved[:, :, start - move.keys.start : stop - move.keys.start].mT
            own.copy_(moved.view(own.shape).where(move.readers[:, rows, None], own))

    def _folded(self, per_head: Tensor) -> Tensor:
        """Stacks each key head's query heads as extra rows, so that keys are never copied per head."""
        return per_head.reshape(per_head.shape[0], self.key.shape[1], -1, per_head.shape[-1])

    def _blocks(self, rows: slice, copies: int) -> Iterator[slice]:
        """Splits `rows` so that `copies` of a block's rows × keys stay within the device's bound."""
        keys = len(self.mask.keys)
        if self.mask.causal and self.mask.window is not None:
            keys = min(keys, self.mask.window + MAX_BLOCK_ROWS)
        budget = BLOCK_ELEMENTS.get(self.query.device.type, DEFAULT_BLOCK_ELEMENTS)
        # Half of a block's corner is masked.
        most = MAX_BLOCK_ROWS if self.query.is_cuda else MAX_BLOCK_ROWS // 2
        step = min(max(budget // (self.query.shape[0] * copies * keys), 16), most)
        for start in range(rows.start, rows.stop, step):
            yield slice(start, min(start + step, rows.stop))


def _lower_right(queries: int, keys: int) -> CausalBias:
    """torch's `causal_lower_right`, which would allocate [2, queries, keys] on the host and never read it."""
    # The allocation is `Tensor.__new__` taking the arguments for a shape, so only `__init__` gets the true ones.
    mask = CausalBias(CausalVariant.LOWER_RIGHT, 1, 1)
    CausalBias.__init__(mask, CausalVariant.LOWER_RIGHT, queries, keys)
    return mask


def _has_grouped_flash_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    cuda = torch.backends.cuda
    return cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, False, True))
