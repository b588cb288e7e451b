"""Routes a model's attention through `LayerCall`, and puts the model back afterwards."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from attnprobe.attention.errors import UnsupportedModelError
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.mask import LazyMask, make_mask
from attnprobe.attention.own_attention import find_own_attention, patched_attention_modules

# Stands in for each layer's attention: it is given the call, and returns the output.
Attender = Callable[[LayerCall], Tensor]

# transformers changes code paths when this name holds "sdpa" or "flash".
IMPLEMENTATION = "attnprobe"

# Tensors that models pass along to the attention function and that take no part in its maths.
INERT_TENSORS = {"position_ids", "cache_position", "token_type_ids", "num_items_in_batch", "input_ids"}

_attenders: WeakKeyDictionary[nn.Module, tuple[Attender, str]] = WeakKeyDictionary()


def model_name(model: nn.Module) -> str:
    """The architecture's class name, under any wrapper such as PEFT's."""
    inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    return type(inner).__name__


def refusal(name: str, cause: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{name} cannot be measured: {cause}.")


def require_stock_attention(model: nn.Module) -> None:
    """Refuse a model whose attention function the probe would replace with different maths."""
    if own := find_own_attention(text_decoder(model), IMPLEMENTATION):
        raise refusal(
            model_name(model),
            f"it uses {own}. attnprobe computes attention itself, so that code would never run. If it is plain "
            "softmax attention, use transformers' own, as with model.set_attn_implementation('sdpa'). If not, "
            "serve the model, and test it with backend: openai",
        )


def drops_rows_in_generate(model: nn.Module) -> bool:
    """Say whether `generate` gives the last layers only the prompt's last row, where the probe gives them all."""
    decoder = text_decoder(model)
    shares_keys = getattr(decoder.config, "num_kv_shared_layers", 0)
    keeps_rows = decoder.config.output_hidden_states
    return bool(shares_keys) and not keeps_rows and any(map(_may_drop_rows, decoder.modules()))


@contextmanager
def intercept(model: nn.Module, attender: Attender) -> Iterator[None]:
    name, decoder = model_name(model), text_decoder(model)
    modules = list(decoder.modules())
    if decoder in _attenders:
        raise RuntimeError(f"{name} is already being probed. Give one AttentionProbe all the spans.")
    require_stock_attention(model)
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, make_mask)
    previous = decoder.config._attn_implementation
    decoder.set_attn_implementation(IMPLEMENTATION)
    # For such a model transformers only logs a warning.
    if decoder.config._attn_implementation != IMPLEMENTATION:
        raise refusal(name, "its attention bypasses transformers' AttentionInterface")
    watch = _BypassWatch(attender, name)
    _attenders.update(dict.fromkeys(modules, (watch.attend, name)))
    try:
        with ExitStack() as hooks:
            for module in filter(_may_drop_rows, modules):
                hooks.enter_context(module.register_forward_pre_hook(_keep_every_row, with_kwargs=True))
            for module, place in patched_attention_modules(decoder).items():
                hooks.enter_context(module.register_forward_pre_hook(watch.before))
                hooks.enter_context(module.register_forward_hook(partial(watch.after, place)))
            yield
    finally:
        for module in modules:
            del _attenders[module]
        decoder.set_attn_implementation(previous)


class _BypassWatch:
    """Refuses a patched attention module that never calls the probe, since it would go unmeasured and unsteered."""

    def __init__(self, attender: Attender, name: str) -> None:
        self._attender, self._name = attender, name
        self._attended = False

    def attend(self, call: LayerCall) -> Tensor:
        self._attended = True
        return self._attender(call)

    def before(self, *_: object) -> None:
        self._attended = False

    def after(self, place: str, *_: object) -> None:
        if not self._attended:
            raise refusal(self._name, f"the forward of {place} bypasses transformers' AttentionInterface")


def text_decoder(model: nn.Module) -> Any:
    """The language model inside a wrapper or beside a vision tower."""
    models = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not models:
        raise refusal(model_name(model), "it is not a transformers model")
    if getattr(models[0].config, "is_encoder_decoder", False):
        raise refusal(model_name(model), "it is an encoder-decoder model, and only decoders are supported")
    text_config = models[0].config.get_text_config(decoder=True)
    return next((inner for inner in models if inner.config is text_config), models[0])


def _may_drop_rows(module: nn.Module) -> bool:
    """A stack of layers that is told which logits are wanted skips the other rows where keys are shared."""
    return (
        isinstance(module, PreTrainedModel)
        and not module.can_generate()
        and "logits_to_keep" in inspect.signature(module.forward).parameters
    )


def _keep_every_row(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Any row may be measured or steered. transformers drops rows for a count, and not for the same slice."""
    kept = kwargs.get("logits_to_keep", 0)
    return args, {**kwargs, "logits_to_keep": slice(-kept, None) if isinstance(kept, int) else kept}


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: object,
) -> tuple[Tensor, None]:
    # A second model that shares the probed model's config object arrives here with no attender.
    attender, name = _attenders.get(module, (LayerCall.output, type(module).__name__))
    layer = getattr(module, "layer_idx", None)
    unknown = [key for key, extra in extras.items() if isinstance(extra, Tensor) and key not in INERT_TENSORS]
    if unknown:
        raise refusal(name, f"its attention takes {', '.join(unknown)}, which the probe does not apply")
    if not isinstance(attention_mask, LazyMask):
        raise refusal(name, "its attention got a mask that transformers did not build, such as a 4D mask")
    if (query.shape[2], key.shape[2]) != (len(attention_mask.queries), len(attention_mask.keys)):
        raise refusal(name, "its keys do not correspond one to one to the tokens")
    if not isinstance(layer, int):
        raise refusal(name, "its attention modules have no layer_idx")
    if dropout:
        raise ValueError(f"{name} is in training mode, with attention dropout on. Call model.eval() first.")
    scaling = query.shape[-1] ** -0.5 if scaling is None else scaling
    return attender(LayerCall(layer, query, key, value, attention_mask, scaling, softcap, s_aux)), None
