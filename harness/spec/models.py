"""The schema of models.yaml."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import Field, JsonValue, ValidationInfo, field_validator

from harness.spec.base import AnyCase, OneOrMore, Spec, beside_file
from harness.spec.grid import TokenCount
from harness.spec.sampling import Sampling
from harness.spec.yaml_file import load_yaml

NO_TEMPLATE = "none"
Positive = Annotated[TokenCount, Field(ge=1)]


class ModelEntry(Spec):
    backend: Annotated[Literal["transformers"], AnyCase] = "transformers"
    model: str = Field(min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    context_window: Positive | None = None
    max_tokens: Positive | None = None
    sampling: Sampling = Sampling()
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMore] = ()
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    adapter: str | None = None
    rope: dict[str, JsonValue] = Field(default_factory=dict)
    load: dict[str, JsonValue] = Field(default_factory=dict)

    @field_validator("model", "tokenizer", "adapter")
    @classmethod
    def _folder_or_id(cls, name: str, info: ValidationInfo) -> str:
        folder = beside_file(name, info)
        return str(folder.resolve()) if folder.is_dir() else name

    @field_validator("chat_template")
    @classmethod
    def _template_file(cls, name: str, info: ValidationInfo) -> str:
        return NO_TEMPLATE if name.lower() == NO_TEMPLATE else str(beside_file(name, info))

    @field_validator("load")
    @classmethod
    def _no_secrets(cls, load: dict[str, Any]) -> dict[str, Any]:
        if "token" in load or "hf_token" in load:
            raise ValueError("a token here would be stored with every run. Set HF_TOKEN in the environment.")
        if "revision" in load:
            raise ValueError("revision goes beside load, not inside it.")
        return load

    @property
    def trust_remote_code(self) -> bool:
        return self.load.get("trust_remote_code") is True


class ModelsFile(Spec):
    models: dict[str, ModelEntry] = Field(min_length=1)


def load_models(path: Path) -> dict[str, ModelEntry]:
    # YAML's own types stand here, because `load` and its like go to other libraries unread.
    return load_yaml(path, ModelsFile, yaml.CSafeLoader).models
