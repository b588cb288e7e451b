"""Chooses how a CPU computes a model's float32 matrix products, which are most of a sweep's time."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

LEAST_WEIGHTS = 2**16  # below this, oneDNN's set-up costs more than it saves


def onednn_is_faster() -> bool:
    """torch's default, MKL, runs at about half of oneDNN's speed on an AMD CPU with AVX-512."""
    cpu = torch.cpu.get_capabilities()
    suits = str(cpu.get("cpu_name")).startswith("AMD") and bool(cpu.get("avx512_f"))
    return suits and hasattr(torch.ops.mkldnn, "_linear_pointwise") and bool(torch.backends.mkldnn.enabled)


def on_onednn(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    """The operator that torch.compile emits. The public `to_mkldnn` copies both ways, and loses half the gain."""
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


class Products:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        in_float32_on_cpu = device.type == "cpu" and dtype == torch.float32
        self._on_onednn = in_float32_on_cpu and onednn_is_faster()
        self._on_mkl = in_float32_on_cpu and not self._on_onednn and torch.backends.mkl.is_available()

    def chosen(self) -> AbstractContextManager[Any]:
        """Run the model inside this. It changes neither the model nor other threads."""
        if self._on_onednn and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu"):
            return _LinearOnOneDnn()
        return nullcontext()

    def spare_rows(self, rows: int) -> int:
        """MKL changes its method at 64 rows, and takes less time there than at 24."""
        return 64 - rows if self._on_mkl and 24 <= rows < 64 else 0


class _LinearOnOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and not kwargs and _suits_onednn(*args):
            return on_onednn(*args)
        return func(*args, **(kwargs or {}))


def _suits_onednn(states: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Quantised weights are subclasses with products of their own, and an unused expert gets no rows."""
    plain = all(
        type(one) in (Tensor, nn.Parameter)
        and one.is_cpu
        and one.dtype == torch.float32
        and one.is_contiguous()
        for one in (states, weight, bias)
        if one is not None
    )
    return plain and states.ndim > 1 and states.numel() > 0 and weight.numel() >= LEAST_WEIGHTS
