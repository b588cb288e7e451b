"""Says which weights these are, so that a reply is never reused after they change."""

import hashlib
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from attnprobe_harness.errors import InputError, first_line
from attnprobe_harness.hashing import digest


def stored_revision(name: str, file: str, revision: str | None = None) -> str:
    """A Hub model's commit. For a folder, a hash of its files' sizes and times: reading them takes minutes."""
    folder = stored_file(name, file, revision).parent
    if not Path(name).is_dir():
        return folder.name
    stats = {
        path.name: path.stat() for path in folder.iterdir() if path.suffix in (".safetensors", ".json", ".py")
    }
    return digest({name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()})


def adapter_revision(name: str) -> str:
    """A hash of its contents, which are small, so that a copy on another machine is the same adapter."""
    hashes = []
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        with stored_file(name, file).open("rb") as contents:
            hashes.append(hashlib.file_digest(contents, "sha256").hexdigest())
    return digest(hashes)


def stored_file(name: str, file: str, revision: str | None = None) -> Path:
    if Path(name).is_dir() and not Path(name, file).is_file():
        raise InputError(f"The folder {name} has no {file}.")
    try:
        return Path(cached_file(name, file, revision=revision))
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot get {file} of {name}: {first_line(error)}\n"
            "Check the name and the revision. For a gated model, accept its licence and set HF_TOKEN."
        ) from None


def loaded_revision(model: Any) -> str:
    """A checksum of the weights as they are now, since a researcher may have edited them."""
    checksum = 0
    for tensor in model.state_dict().values():
        if type(tensor) is torch.Tensor and not tensor.is_meta:
            contents = tensor.cpu().contiguous().reshape(-1).view(torch.uint8)
            checksum = zlib.crc32(contents.numpy().data, checksum)
    adapters = [
        (module.active_adapters, module.disable_adapters, str(getattr(module, "scaling", "")))
        for module in model.modules()
        if isinstance(getattr(module, "disable_adapters", None), bool)
    ]
    return digest(checksum, adapters, model.config.to_json_string())
