"""A mask that is a rule rather than a matrix, so that only a bounded block of it ever exists."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.masking_utils import sdpa_mask

from attnprobe.attention.errors import UnsupportedModelError

# (batch, head, query slot, key slot) -> may attend. The arguments broadcast.
MaskRule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

# Every layer of a pass asks for the same blocks; this many mask elements are kept for them.
KEPT_ELEMENTS = 1 << 25
ROW_ALIGNMENT = 16  # a GPU's kernel copies a mask whose rows do not start at such a multiple


class _Canvas:
    """One buffer for the blocks that are too large to keep, which differ only in their last columns."""

    def __init__(self, like: Tensor, batch: int, rows: int, keys: int) -> None:
        self._buffer = like.new_zeros(batch, 1, rows, keys + -keys % ROW_ALIGNMENT)[..., :keys]
        self._painted = keys  # the columns before this one are all 0

    def fits(self, like: Tensor, rows: int, keys: int) -> bool:
        buffer = self._buffer
        return buffer.device == like.device and buffer.shape[2] >= rows and buffer.shape[3] == keys

    def paint(self, hidden: Tensor) -> Tensor:
        """The block whose last columns are -inf where `hidden` is true."""
        self._buffer[..., self._painted :] = 0
        self._painted = self._buffer.shape[3] - hidden.shape[3]
        block = self._buffer[:, :, : hidden.shape[2]]
        block[..., self._painted :].masked_fill_(hidden, -torch.inf)
        return block


@dataclass(eq=False)
class LazyMask:
    """Which keys each query of one forward pass may see. A slot is an index into the whole sequence."""

    rule: MaskRule
    batch: int
    queries: range
    keys: range
    padding: Tensor | None
    causal: bool  # no query sees a later slot, and none sees further back than `window`
    window: int | None
    use_vmap: bool
    device: torch.device | str
    model_name: str
    _kept: dict[tuple[Any, ...], Tensor] = field(default_factory=dict, init=False)
    _corners: dict[tuple[int, int], Tensor] = field(default_factory=dict, init=False)
    _canvases: dict[torch.dtype, _Canvas] = field(default_factory=dict, init=False)

    ndim = 4  # tells transformers that this mask is already prepared

    @property
    def plain(self) -> bool:
        """Whether a kernel's own causal mask says it all."""
        windowed = self.window is not None and self.queries.stop > self.window
        return self.causal and self.padding is None and not windowed

    def reach(self, rows: slice) -> slice:
        """The keys that these query rows could see, as indices into the layer's keys."""
        if not self.causal:
            return slice(0, len(self.keys))
        queries = self.queries[rows]
        first = 0 if self.window is None else queries.start - self.window + 1
        return slice(max(first - self.keys.start, 0), min(queries.stop - self.keys.start, len(self.keys)))

    def additive(self, rows: slice, like: Tensor, repeat: int = 1, sink_key: bool = False) -> Tensor:
        """0 or -inf, [batch, 1, repeat × rows, reach(rows)], with the dtype and device of `like`.

        `sink_key` puts a column of 0 first. The next call may overwrite the block.
        """
        name = (rows.start, rows.stop, like.dtype, like.device, repeat, sink_key)
        if name in self._kept:
            return self._kept[name]
        height, width = repeat * len(self.queries[rows]), len(self.keys[self.reach(rows)]) + sink_key
        if _has_room(self._kept, self.batch * height * width):
            hidden = pad(self._hidden(rows), (int(sink_key), 0)).to(like.device)
            block = like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf).repeat(1, 1, repeat, 1)
            self._kept[name] = block
            return block
        canvas = self._canvases.get(like.dtype)
        # A backward pass reads each block again, so there they cannot share a buffer.
        if canvas is None or not canvas.fits(like, height, width) or torch.is_grad_enabled():
            canvas = self._canvases[like.dtype] = _Canvas(like, self.batch, height, width)
        return canvas.paint(self._corner(rows).to(like.device).repeat(1, 1, repeat, 1))

    def _hidden(self, rows: slice) -> Tensor:
        """True where a row may not see a key, [batch, 1, rows, reach(rows)]."""
        queries, keys = self.queries[rows], self.keys[self.reach(rows)]
        return ~sdpa_mask(
            batch_size=self.batch,
            q_length=len(queries),
            kv_length=len(keys),
            q_offset=queries.start,
            kv_offset=keys.start,
            mask_function=self.rule,
            attention_mask=self.padding,
            allow_is_causal_skip=False,
            use_vmap=self.use_vmap,
            device=self.device,
        )

    def _corner(self, rows: slice) -> Tensor:
        """`_hidden` from its first column that hides anything. Behind a long context, little is left."""
        name = (rows.start, rows.stop)
        if name in self._corners:
            return self._corners[name]
        hidden = self._hidden(rows)
        hiding = hidden.flatten(0, 2).any(dim=0).nonzero()
        corner = hidden[..., int(hiding[0]) if len(hiding) else hidden.shape[3] :].clone()
        if _has_room(self._corners, corner.numel()):
            self._corners[name] = corner
        return corner

    def branched(self, positions: Tensor, owners: Tensor) -> "LazyMask":
        """The mask for several continuations packed behind one context.

        `positions` gives each slot's place in its own sequence and `owners` its branch, -1 for the context.
        """

        def rule(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            related = (owners[key] < 0) | (owners[key] == owners[query])
            return self.rule(batch, head, positions[query], positions[key]) & related

        return replace(self, rule=rule, causal=False)

    def to(self, *args: object, **kwargs: object) -> Self:
        """Blocks are made for each layer's device, so there is nothing to move."""
        return self

    contiguous = to

    def _refuse(self, *args: object) -> NoReturn:
        raise UnsupportedModelError(
            f"{self.model_name} cannot be measured: it changes the attention mask in code of its own."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        """A patched attention forward may hand the mask to torch, whose own error would not name the cause."""
        raise UnsupportedModelError(
            "This model cannot be measured: it applies the attention mask in code of its own, which bypasses "
            "transformers' AttentionInterface."
        )

    __getitem__ = __add__ = __radd__ = __and__ = __invert__ = size = _refuse
    dtype = shape = property(_refuse)


def _has_room(kept: dict[Any, Tensor], elements: int) -> bool:
    return elements + sum(block.numel() for block in kept.values()) <= KEPT_ELEMENTS


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    mask_function: MaskRule,
    config: Any,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    attention_mask: Tensor | LazyMask | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = True,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: object,
) -> LazyMask:
    """The function registered with transformers' `AttentionMaskInterface`."""
    if isinstance(attention_mask, LazyMask):
        return attention_mask
    first_query, first_key = int(q_offset), int(kv_offset)
    unpadded = attention_mask is None or bool(attention_mask.all())
    return LazyMask(
        rule=mask_function,
        batch=batch_size,
        queries=range(first_query, first_query + q_length),
        keys=range(first_key, first_key + kv_length),
        padding=None if unpadded else attention_mask,
        # transformers allows the skip exactly when nothing overlays the causal or windowed rule.
        causal=allow_is_causal_skip,
        window=local_size,
        use_vmap=use_vmap,
        device=device,
        model_name=config.model_type,
    )
