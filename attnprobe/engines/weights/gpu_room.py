"""Limits the weights on each GPU, since `device_map: auto` knows nothing of the cache that will lie beside them."""

from typing import Any, NamedTuple

from accelerate.utils import get_max_memory
from transformers.integrations.accelerate import get_balanced_memory, infer_auto_device_map

Limits = dict[int | str, int]  # as transformers' max_memory: bytes for each GPU's number, and for "cpu"

WORKSPACE = 4_000_000_000  # bytes on each GPU for a pass's activations, and at most a tenth of it
LESSER_SHARES = (0.75, 0.5, 0.25)  # of the room that is wanted, tried where the weights do not leave it all
DEFAULT_SHARE = 0.9  # what transformers fills of the CPU, and of a lone GPU, when it is given no limits


class Room(NamedTuple):
    limits: Limits | None  # None leaves the choice to transformers
    enough: bool  # false where the cache is known not to fit


def free_memory() -> Limits:
    return get_max_memory()


def leave_room(empty: Any, cache: int, free: Limits, quantised: bool) -> Room:
    """As much room for `cache` bytes as can be had with no weight moved off the GPUs for it."""
    weights = empty.get_memory_footprint()
    first, *others = sorted(device for device in free if isinstance(device, int))

    def leaving(share: float) -> Limits:
        # A layer's cache lies on its GPU, so each GPU holds the same part of the cache as of the weights.
        part = weights / (weights + share * cache)
        limits: Limits = {
            gpu: int((free[gpu] - share * _workspace(free[gpu])) * part) for gpu in (first, *others)
        }
        return {**limits, "cpu": int(free["cpu"] * DEFAULT_SHARE)}

    if _stays_on_gpus(empty, limits := leaving(1)):
        return Room(limits, True)
    if quantised:  # it is smaller than `empty` by an unknown factor, so it may well fit
        return Room(None, True)
    if _stays_on_gpus(empty, free if others else {**free, first: int(free[first] * DEFAULT_SHARE)}):
        fitting = (less for less in map(leaving, LESSER_SHARES) if _stays_on_gpus(empty, less))
        return Room(next(fitting, None), False)
    # Weights are offloaded in any case. Those layers run on the first GPU, and their cache stays there.
    on_first = max(1 - sum(limits[gpu] for gpu in others) / weights, 0)
    limits[first] = int(free[first] - _workspace(free[first]) - cache * on_first)
    return Room(limits, True) if limits[first] > 0 else Room(None, False)


def _workspace(free: int) -> float:
    return min(WORKSPACE, free / 10)


def _stays_on_gpus(empty: Any, limits: Limits) -> bool:
    """By the same steps that transformers will take."""
    unsplit = empty._no_split_modules
    balanced = get_balanced_memory(empty, dict(limits), no_split_module_classes=unsplit)
    places = infer_auto_device_map(empty, balanced, no_split_module_classes=unsplit)
    return all(isinstance(device, int) for device in places.values())
