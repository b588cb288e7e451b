"""`attnprobe.steer`: applies a fix's steering to a user's own `generate` calls, by the code that proved it."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch

from attnprobe.api.targets import PathLike
from attnprobe.attention.intercept import intercept, require_stock_attention
from attnprobe.attention.layer import LayerCall
from attnprobe.attention.spans import span_at
from attnprobe.engines.passes.forward import Forward
from attnprobe.engines.passes.steerer import Steer as Steering
from attnprobe.engines.passes.steerer import Steerer
from attnprobe_harness.backends.protocol import Request
from attnprobe_harness.checks.kind import CANARY
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.contexts.requests import intervention, require_heads
from attnprobe_harness.errors import InputError
from attnprobe_harness.fixes.kinds.steer import SteerSettings
from attnprobe_harness.fixes.result import FIX_FILE, FIX_FOLDER, Steered, load_fix
from attnprobe_harness.parsing.quoting import pattern_of
from attnprobe_harness.prompts.prompt import Prompt
from attnprobe_harness.prompts.steered import STEERED, first_copies, merged

CODE = r"\w+(?:[-./@]\w+)*"


@contextmanager
def steer(model: Any, tokenizer: Any, fix: PathLike) -> Iterator[None]:
    """Within the block, each `model.generate` call attends to the fixed rules as `attnprobe fix --steer` proved.

    model: a loaded transformers model. No server or API can be steered.
    fix: the folder RUN/fix.

    Each call takes one prompt, as `input_ids`, which must hold a steered rule in its own words.
    """
    places = (Path(fix), Path(fix, FIX_FILE), Path(fix, FIX_FOLDER, FIX_FILE))
    if (file := next((place for place in places if place.is_file()), None)) is None:
        raise InputError(f"{fix} has no {FIX_FILE}. Name the folder that `attnprobe fix` wrote, RUN/fix.")
    if not (result := load_fix(file)).steering:
        raise InputError(f"The fix in {fix} does not steer. Apply its prompt.md, or its remind.py.")
    if (name := model.config.name_or_path) and Path(name).name != Path(result.model).name:
        warnings.warn(f"The steering was proven on {result.model}, and this model is {name}.", stacklevel=3)
    require_stock_attention(model)
    forward, generate, shadowed = Forward(model), model.generate, vars(model).get("generate")

    @wraps(generate)
    def steered(*arguments: Any, **settings: Any) -> Any:
        ids = arguments[0] if arguments else settings.get("input_ids", settings.get("inputs"))
        request = _request(
            _one_prompt(ids), tokenizer, result.steering, model.config.get_text_config(decoder=True)
        )
        with intercept(model, forward.attend):
            steerer = Steerer([request], request.prompt.spans, forward.rotation)

            @lru_cache(maxsize=1)
            def for_pass(queries: range) -> Steering | None:
                return steerer.for_pass([0] * len(queries), queries)

            def watch(call: LayerCall) -> None:
                if change := for_pass(call.mask.queries):
                    change(call)

            forward.watcher = watch
            try:
                return generate(*arguments, **settings)
            finally:
                forward.watcher = None

    model.generate = steered
    try:
        yield
    finally:
        del model.generate
        if shadowed:
            model.generate = shadowed


def _one_prompt(ids: Any) -> list[int]:
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not (ids == ids[:1]).all():
        raise InputError(
            "Steering takes one prompt a call, as input_ids. Call generate once for each prompt."
        )
    return ids[0].tolist()


def _pattern(wording: str) -> str:
    """The canary is any code. At an end of the rule it must not run on into the chat template's own text."""
    pattern, canary = pattern_of(wording), pattern_of(CANARY)
    middle = pattern.removeprefix(canary).removesuffix(canary).replace(canary, r"\S+?")
    return CODE * pattern.startswith(canary) + middle + CODE * pattern.endswith(canary)


def _request(ids: list[int], tokenizer: Any, steering: Sequence[Steered], config: Any) -> Request:
    text, found, settings = tokenizer.decode(ids, clean_up_tokenization_spaces=False), [], set()
    for rule in steering:
        if match := next(first_copies(map(_pattern, rule.wordings), text), None):
            found.append(span_at(tokenizer, ids, match.start(), match[0]))
            settings.add(SteerSettings.model_validate(rule.settings))
    if not found:
        raise InputError(
            f"The prompt does not hold the rule that is to be steered: {steering[0].wordings[0]}"
        )
    if len(settings) > 1:
        raise InputError("The prompt holds rules that were proven apart, each with steering of its own.")
    require_heads(chosen := settings.pop(), config.to_dict())
    spans, tokens = {STEERED: merged(found)}, np.array(ids, np.int32)
    prompt = Prompt([], tokens[:-1], tokens[-1:], None, spans, "")
    return Request("", prompt, 0, Sampling(), intervention=intervention(chosen, spans, len(ids)))
