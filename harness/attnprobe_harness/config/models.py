"""The schema of models.yaml."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import yaml
from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from attnprobe_harness.config.backends import ENGINES, LOGGED, PROVIDERS, Ability
from attnprobe_harness.config.markers import Marker
from attnprobe_harness.config.price import Price
from attnprobe_harness.config.sampling import Sampling
from attnprobe_harness.parsing.base import AnyCase, OneOrMore, Spec, beside_file, canonical_key
from attnprobe_harness.parsing.numbers import TokenCount, Whole
from attnprobe_harness.parsing.yaml_file import load_yaml, with_yaml_types

NO_TEMPLATE = "none"
BackendName: Any = Literal[*ENGINES, *PROVIDERS]
Positive = Annotated[TokenCount, Field(ge=1)]

SERVED_KEYS = (
    *("base_url", "api_key_env", "concurrency", "timeout", "max_retries"),
    *("params", "price", "cache_marks", "stop_reasons"),
)
PASSED_ON_KEYS = ("chat_template_kwargs", "rope", "load", "params")  # other libraries read these
SECRET_NAME = re.compile(
    r"(?i)(?!(bos|eos|pad|unk|sep|cls|mask)_token)(.*[_-])?(api[_-]?key|authorization|token|secret|password|headers)"
)


class ModelEntry(Spec):
    backend: Annotated[BackendName, AnyCase] = "transformers"
    model: str = Field(min_length=1)
    revision: str | None = None
    tokenizer: str | None = None
    context_window: Positive | None = None
    max_tokens: Positive | None = None
    sampling: Sampling = Sampling()
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMore] = ()
    chat_template: str | None = None
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    reasoning_markers: tuple[str, str] | None = None
    answer_markers: tuple[str, str] | None = None
    adapter: str | None = None
    rope: dict[str, JsonValue] = Field(default_factory=dict)
    load: dict[str, JsonValue] = Field(default_factory=dict)
    structured_output: bool = True
    base_url: str | None = None
    api_key_env: str | None = None
    concurrency: Whole = Field(default=4, ge=1, le=512)
    timeout: float = Field(default=600, gt=0)
    max_retries: int = Field(default=4, ge=0, le=20)
    params: dict[str, JsonValue] = Field(default_factory=dict)
    price: Price | None = None
    cache_marks: bool | None = None
    stop_reasons: Annotated[tuple[str, ...], OneOrMore] | None = None

    @field_validator("model", "tokenizer", "adapter")
    @classmethod
    def _folder_or_id(cls, name: str, info: ValidationInfo) -> str:
        if info.field_name == "model" and info.data.get("backend") in (*PROVIDERS, LOGGED):
            return name  # the server's name for it
        folder = beside_file(name, info)
        return str(folder.resolve()) if folder.is_dir() else name

    @field_validator("chat_template")
    @classmethod
    def _template_file(cls, name: str, info: ValidationInfo) -> str:
        return NO_TEMPLATE if name.lower() == NO_TEMPLATE else str(beside_file(name, info))

    @field_validator("reasoning_markers", "answer_markers", mode="before")
    @classmethod
    def _opener_and_closer(cls, pair: Any) -> Any:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not pair[1]:
            raise ValueError('should be ["OPENER", "CLOSER"]. The opener is "" if the model writes none.')
        return pair

    @field_validator("load")
    @classmethod
    def _no_secrets(cls, load: dict[str, Any]) -> dict[str, Any]:
        if name := _secret_in(load):
            raise ValueError(f"{name} here would be stored with every run. Set HF_TOKEN in the environment.")
        if "revision" in load:
            raise ValueError("revision goes beside load, not inside it.")
        return load

    @field_validator("base_url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        return checked_url(url)

    @field_validator("api_key_env")
    @classmethod
    def _a_name_and_not_a_key(cls, name: str) -> str:
        if not re.fullmatch(r"\$?[A-Za-z_]\w{0,63}", name) or (len(name) > 24 and not name.isupper()):
            raise ValueError("should be the name of an environment variable, such as MY_KEY, never the key.")
        return name.removeprefix("$")

    @field_validator("params")
    @classmethod
    def _passable(cls, params: dict[str, Any]) -> dict[str, Any]:
        if name := _secret_in(params):
            raise ValueError(f"{name} would be stored with every run. Name a variable in api_key_env.")
        for name in params:
            if name in ("model", "messages", "system", "stream", "n", "max_tokens", "max_completion_tokens"):
                raise ValueError(f"attnprobe sets {name} itself. Remove it from params.")
        return params

    @model_validator(mode="after")
    def _keys_suit_the_backend(self) -> Self:
        if self.served:
            load, bare = self.load.keys() - {"trust_remote_code"}, self.chat_template == NO_TEMPLATE
            local = {"adapter": self.adapter, "rope": self.rope, "load": load, "chat_template: none": bare}
            unused = [key for key, given in local.items() if given]
            fix = "Set it where the server is started"
        else:
            unused = [key for key in SERVED_KEYS if getattr(self, key) != self._default(key)]
            fix = f"Set backend: {' or '.join(PROVIDERS)}, or remove it"
        if unused:
            raise ValueError(f"{unused[0]} would have no effect with backend: {self.backend}. {fix}.")
        return self

    @classmethod
    def _default(cls, key: str) -> object:
        return cls.model_fields[key].get_default(call_default_factory=True)

    @property
    def served(self) -> bool:
        return self.backend in PROVIDERS

    @property
    def logged(self) -> bool:
        return self.backend == LOGGED

    def can(self, ability: Ability) -> bool:
        """Return whether its backend has that ability. This needs no import of the backend."""
        return not self.served and ability in ENGINES[self.backend].abilities

    @property
    def markers(self) -> list[Marker]:
        own = [Marker("reasoning", *self.reasoning_markers)] if self.reasoning_markers else []
        return [*own, Marker("answer", *self.answer_markers)] if self.answer_markers else own

    @property
    def trust_remote_code(self) -> bool:
        return self.load.get("trust_remote_code") is True


def _secret_in(value: Any) -> str | None:
    """The first key, at any depth, that is named like a credential."""
    if isinstance(value, dict):
        return next(filter(SECRET_NAME.fullmatch, value), None) or _secret_in([*value.values()])
    return next(filter(None, map(_secret_in, value)), None) if isinstance(value, list) else None


def checked_url(url: str) -> str:
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an address such as http://127.0.0.1:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise ValueError("a password or a query here would be stored with every run. Use api_key_env.")
    return parts.geturl().rstrip("/")


class ModelsFile(Spec):
    models: dict[str, ModelEntry] = Field(min_length=1)


def load_models(path: Path) -> dict[str, ModelEntry]:
    return load_yaml(path, ModelsFile, _type_what_is_passed_on).models


def _type_what_is_passed_on(node: yaml.Node, depth: int = 0) -> None:
    """`depth` is 0 for the file, 1 for its models and 2 for an entry."""
    if isinstance(node, yaml.SequenceNode):  # the mappings that a merge key names
        for item in node.value:
            _type_what_is_passed_on(item, depth)
    elif isinstance(node, yaml.MappingNode):
        for index, (key, value) in enumerate(node.value):
            name = canonical_key(key.value)
            # Only YAML reads such numbers as 1.0e+6, 0x40 and 10:00.
            unusual = name in ("context_window", "max_tokens", "timeout") and re.search(
                "[ex:]", str(value.value)
            )
            if depth == 2 and (name in PASSED_ON_KEYS or unusual):
                node.value[index] = key, with_yaml_types(value)
            else:
                _type_what_is_passed_on(value, depth if key.value == "<<" else depth + 1)
