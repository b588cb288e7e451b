"""Describes a model behind an API as a `Target`."""

import os
import platform
from functools import partial
from importlib.metadata import version
from urllib.parse import urlsplit

from attnprobe_harness.backends.protocol import Target
from attnprobe_harness.backends.served.backend import ServedBackend
from attnprobe_harness.backends.served.prompt_count import PromptCount, refuse_truncation
from attnprobe_harness.backends.served.provider import Provider, provider_class
from attnprobe_harness.backends.served.server import Address, Server
from attnprobe_harness.config.models import ModelEntry, checked_url
from attnprobe_harness.errors import InputError
from attnprobe_harness.hashing import digest
from attnprobe_harness.prompts.contents_only import PREFIX, TiktokenTokenizer
from attnprobe_harness.prompts.tokenizer import Tokenizer

DEFAULT_TOKENIZER = f"{PREFIX}o200k_base"


def served_target(name: str, entry: ModelEntry) -> Target:
    refuse_truncation(name, entry.params)
    kind = provider_class(entry.backend)
    address = _address(entry, kind)
    hosted = urlsplit(address.url).hostname == urlsplit(kind.hosted_url).hostname
    tokenizer = _tokenizer(name, entry, hosted)
    own_tokenizer = tokenizer.exact or (hosted and kind.counts_in_tiktoken and not entry.tokenizer)
    dialect = kind(entry, hosted, tokenizer.exact)
    server = Server(entry, dialect, address, PromptCount(tokenizer, stand_in=not own_tokenizer))
    may_be_vllm = kind.spoken_by_vllm and not hosted
    greet = partial(server.check_tokens, tokenizer=tokenizer) if may_be_vllm else None
    libraries = {package: version(package) for package in ("attnprobe", kind.sdk.__name__)}
    settings = [entry.model, entry.revision, entry.params, entry.chat_template_kwargs]
    return Target(
        name=name,
        entry=entry,
        version=entry.model,
        fingerprint=digest(entry.backend, address.url, settings),
        tokenizer=tokenizer,
        window=entry.context_window or _window(name, server, hosted),
        backend=ServedBackend(server, entry.concurrency, greet),
        provenance={"server": address.url, "python": platform.python_version(), **libraries},
        memory=lambda tokens: None,
        check_ready=server.check_key,
    )


def _address(entry: ModelEntry, kind: type[Provider]) -> Address:
    provider, url, variable = entry.backend.upper(), entry.base_url, entry.api_key_env
    if url is None:
        try:
            url = checked_url(os.environ.get(f"{provider}_BASE_URL") or kind.hosted_url)
        except ValueError as error:
            raise InputError(f"{provider}_BASE_URL: {error}") from None
    own = entry.base_url not in (None, kind.hosted_url)
    if not own:
        variable = variable or f"{provider}_API_KEY"
    url = url.removesuffix(kind.url_ending)
    return Address(url, variable, os.environ.get(variable, "").strip() if variable else None, own)


def _tokenizer(name: str, entry: ModelEntry, hosted: bool) -> Tokenizer:
    declared = entry.tokenizer or (DEFAULT_TOKENIZER if hosted or entry.base_url is None else entry.model)
    if declared.lower().startswith(PREFIX):
        return TiktokenTokenizer(declared.lower().replace(" ", ""))
    if entry.tokenizer is None and "/" not in declared:
        raise InputError(
            f"{name} needs tokenizer: in its entry, to place text at exact depths. Name the served model's "
            f"Hugging Face id or folder, or {DEFAULT_TOKENIZER} if its tokenizer is private."
        )
    from attnprobe_harness.prompts.huggingface import HuggingFaceTokenizer, load_tokenizer

    tokenizer = HuggingFaceTokenizer(load_tokenizer(entry, entry.revision), entry)
    if tokenizer.stop:
        raise InputError(f"The tokenizer of {name} has no chat template. Set chat_template: to the server's.")
    return tokenizer


def _window(name: str, server: Server, hosted: bool) -> int:
    listing = {} if hosted else server.listing()
    window = listing.get("max_model_len") or (listing.get("meta") or {}).get("n_ctx")  # vLLM, llama.cpp
    if not isinstance(window, int):
        raise InputError(f"The server does not give the window of {name}. Set context_window in its entry.")
    return window
