"""How each layer turns a key when its position changes, learned by watching the model do it.

Under rotary positions (RoPE) a key is turned in pairs of dimensions, each at its own speed. Models differ in which
dimensions pair up, how many turn, and at what speed in which layer. Measuring covers them all with one short pass.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe.attention.hooks import find_hooks
from attnprobe.attention.intercept import Attender, text_decoder
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.moves import KeyMove
from attnprobe.attention.rope import rope_settings, why_immovable
from attnprobe.attention.spans import Range

TOKENS, ANY_TOKEN = 4, 3
FURTHEST = 1 << 17
MISFIT = 0.05  # of a key's norm. Rounding in half precision stays under a fifth of this

Run = Callable[[Tensor, Tensor, Attender], object]  # a pass over token ids at positions, both [batch, 1]


class ImmovableError(UnsupportedModelError):
    def __init__(self, cause: str) -> None:
        super().__init__(f"This model's keys cannot be moved: {cause}.")
        self.cause = cause


@dataclass(frozen=True, slots=True)
class _Turning:
    first: Tensor  # dimensions, each paired with that of `second`
    second: Tensor
    speeds: Tensor  # float64 radians a position

    def turned(self, keys: Tensor, shift: int) -> Tensor:
        cos, sin = (part(self.speeds * shift).float().to(keys.device) for part in (torch.cos, torch.sin))
        result = keys.float().clone()
        x, y = result[..., self.first], result[..., self.second]
        result[..., self.first], result[..., self.second] = x * cos - y * sin, x * sin + y * cos
        return result


class Rotation:
    def __init__(self, model: nn.Module, run: Run) -> None:
        """Raises ImmovableError."""
        config, embedding = text_decoder(model).config, text_decoder(model).get_input_embeddings()
        if cause := why_immovable(rope_settings(config)):
            raise ImmovableError(cause)
        furthest = min(getattr(config, "max_position_embeddings", FURTHEST) - 1, FURTHEST)
        shifts = [1 << bit for bit in range(furthest.bit_length())]
        positions = torch.tensor([0, *shifts]).repeat_interleave(TOKENS)[:, None]
        # A hook may treat the rows of a batch differently, which would be taken for an effect of position.
        batches = torch.arange(len(positions)).split(1 if find_hooks(model) else len(positions))
        keys: dict[int, list[Tensor]] = defaultdict(list)

        def without_attention(call: LayerCall) -> Tensor:
            # With no output from attention, a token's states are the same at every position.
            keys[call.layer].append(call.key.detach().cpu().double())
            return call.value.new_zeros(len(call.query), 1, call.query.shape[1], call.value.shape[-1])

        def at_random(batch: Tensor, _: nn.Module, inputs: object, states: Tensor) -> Tensor:
            # Real tokens may leave some dimensions of a key at 0, where no turning would show.
            noise = torch.randn(TOKENS, *states.shape[1:], generator=torch.Generator().manual_seed(0))
            return noise[batch % TOKENS].to(states) * states.std().clamp(min=0.01)

        for batch in batches:
            with torch.no_grad(), embedding.register_forward_hook(partial(at_random, batch)):
                run(torch.full_like(positions[batch], ANY_TOKEN), positions[batch], without_attention)
        self._layers = {
            layer: _turning(torch.cat(seen).unflatten(0, (-1, TOKENS)).flatten(1, 3), shifts)
            for layer, seen in keys.items()
        }

    def moves(
        self, call: LayerCall, ranges: Sequence[Range], shift: int, readers: Tensor, first_row: int = 0
    ) -> Iterator[KeyMove]:
        """Those of the keys in `ranges` that the layer still holds."""
        held = call.mask.keys
        for start, stop in ranges:
            own = slice(max(start - held.start, 0), min(stop, held.stop) - held.start)
            if own.start < own.stop:
                yield KeyMove(
                    own, self._layers[call.layer].turned(call.key[:, :, own], shift), readers, first_row
                )


def _turning(keys: Tensor, shifts: list[int]) -> _Turning:
    """`keys` is [positions, samples, dim]: at 0, and then at each of the `shifts`."""

    def misfit(turning: _Turning) -> float:
        expected = torch.stack([turning.turned(keys[0], shift) for shift in shifts])
        return float((expected - keys[1:]).norm() / keys[1:].norm().clamp(min=1e-30))

    pairing = min(_pairings(keys.shape[-1]), key=lambda pairs: _change_in_length(keys, *pairs))
    if misfit(found := _Turning(*pairing, _speeds(keys, *pairing, shifts))) > MISFIT:
        raise ImmovableError("a change of position does more to a key than turn it")
    return found


def _pairings(dim: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Neighbours, or the two halves of a run of dimensions at either end. The widest comes first."""
    for half in range(dim // 2, 0, -1):
        for start in {0, dim - 2 * half}:
            yield torch.arange(start, start + half), torch.arange(start + half, start + 2 * half)
    yield torch.arange(0, dim - 1, 2), torch.arange(1, dim, 2)


def _change_in_length(keys: Tensor, first: Tensor, second: Tensor) -> float:
    """Turning keeps the length of each true pair, and leaves the other dimensions as they are."""
    lengths = keys.clone()
    lengths[..., first] = lengths[..., second] = keys[..., first].hypot(keys[..., second]) / math.sqrt(2)
    return float((lengths[1:] - lengths[0]).norm())


def _speeds(keys: Tensor, first: Tensor, second: Tensor, shifts: list[int]) -> Tensor:
    """Each doubling of the shift halves the error, and the estimate so far says how many whole turns it holds."""
    pairs = torch.complex(keys[..., first], keys[..., second])
    speeds = torch.zeros(len(first), dtype=torch.float64)
    for shift, later in zip(shifts, pairs[1:], strict=True):
        product = (later * pairs[0].conj()).sum(dim=0)
        speeds += (product * torch.exp(-1j * speeds * shift)).angle().where(product != 0, 0) / shift
    return speeds
