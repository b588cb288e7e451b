"""The schema of models.yaml, and the tables of the backends that an entry can name."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import yaml
from pydantic import Field, JsonValue, ValidationInfo, field_validator, model_validator

from attnprobe_harness.config.generation import Marker, Sampling
from attnprobe_harness.config.price import Price
from attnprobe_harness.errors import InputError
from attnprobe_harness.parsing.base import AnyCase, ConfigModel, OneOrMore, canonical_key, resolve_path
from attnprobe_harness.parsing.numbers import TokenCount, WholeNumber
from attnprobe_harness.parsing.yaml_file import load_yaml, with_yaml_types

LOGGED = "logged"  # This pseudo-model generates nothing, and returns the replies in a suite's chat logs.

# These are the things that only some backends can do.
Ability = Literal[
    "measure",  # It records the attention on named token ranges of a prompt.
    "teacher_force",  # It reads a given reply in place of writing one.
    "steer",  # It changes the model's attention while the model runs.
    "skip_vision",  # It can load an image-text model's text part alone.
    "extrapolate_rope",  # It takes positions past the trained length with no RoPE scaling.
]


class EngineRegistration(NamedTuple):
    """A backend that runs in this process. It is imported only when it is used, since that takes seconds."""

    factory: (
        str  # This "module:name" is a function from a model's name and entry to a `backends.protocol.Target`.
    )
    abilities: frozenset[Ability] = frozenset()


ENGINES = {
    "transformers": EngineRegistration(
        "attnprobe.engines.transformers_target:transformers_target",
        frozenset(("measure", "teacher_force", "steer", "skip_vision", "extrapolate_rope")),
    ),
    "vllm": EngineRegistration("attnprobe.engines.vllm_engine:vllm_target"),
    "logged": EngineRegistration("attnprobe_harness.backends.logged:logged_target"),
}
# These backends are chat APIs. Each value names, as "module:name", the class that speaks that API.
PROVIDERS = {
    "openai": "attnprobe_harness.backends.served.openai_chat:OpenAIChat",
    "anthropic": "attnprobe_harness.backends.served.anthropic_messages:AnthropicMessages",
}
# These backends also have a Responses API.
RESPONSES_APIS = {"openai": "attnprobe_harness.backends.served.openai_responses:OpenAIResponses"}


NO_TEMPLATE = "none"  # This is the `chat_template` of a base model.
BackendName: Any = Literal[*ENGINES, *PROVIDERS]
PositiveTokenCount = Annotated[TokenCount, Field(ge=1)]

# Only a model behind a chat API has these keys.
SERVED_KEYS = (
    "api",
    "base_url",
    "api_key_env",
    "concurrency",
    "timeout",
    "max_retries",
    "params",
    "price",
    "cache_marks",
    "stop_reasons",
)
PASSED_ON_KEYS = ("chat_template_kwargs", "rope", "load", "params")  # Other libraries read their values.
SECRET_NAME = re.compile(
    r"(?i)(?!(bos|eos|pad|unk|sep|cls|mask)_token)(.*[_-])?(api[_-]?key|authorization|token|secret|password|headers)"
)


class ModelEntry(ConfigModel):
    """One model of a models file: where it runs, and how it is loaded and prompted."""

    backend: Annotated[BackendName, AnyCase] = "transformers"
    """What runs the model; by default, transformers."""
    model: str = Field(min_length=1)
    """A Hugging Face id, a folder relative to this file, or the server's name for the model."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    tokenizer: str | None = None
    """Another id or folder to take the tokenizer from."""
    context_window: PositiveTokenCount | None = None
    """The most tokens that a prompt and its reply may have; by default, the model's own limit."""
    max_tokens: PositiveTokenCount | None = None
    """The most tokens that a reply may have, in place of the suite's."""
    sampling: Sampling = Sampling()
    """Sampling settings that override the suite's."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], OneOrMore] = ()
    """Strings that end a reply."""
    chat_template: str | None = None
    """A Jinja file, or `none` for a base model."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Variables for the chat template."""
    reasoning_markers: tuple[str, str] | None = None
    """The opener and the closer that the model puts around its reasoning."""
    answer_markers: tuple[str, str] | None = None
    """The opener and the closer that the model puts around its answer."""
    adapter: str | None = None
    """The id or the folder of a PEFT adapter."""
    rope: dict[str, JsonValue] = Field(default_factory=dict)
    """Changes to the RoPE parameters in the model's config."""
    load: dict[str, JsonValue] = Field(default_factory=dict)
    """Arguments for `from_pretrained`, or for vLLM's engine."""
    structured_output: bool = True
    """Whether self-reports and a judge's verdicts use constrained decoding."""
    api: Annotated[Literal["chat", "responses"], AnyCase] | None = None
    """Which of OpenAI's APIs to speak; by default, Chat Completions unless the server asks for Responses."""
    base_url: str | None = None
    """The address of the server, such as http://127.0.0.1:8000/v1."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key."""
    concurrency: WholeNumber = Field(default=4, ge=1, le=512)
    """How many requests may be in flight at once."""
    timeout: float = Field(default=600, gt=0)
    """How many seconds one attempt at a request may take."""
    max_retries: int = Field(default=4, ge=0, le=20)
    """How many times a failed request is tried again."""
    params: dict[str, JsonValue] = Field(default_factory=dict)
    """Fields that are added to the body of each request."""
    price: Price | None = None
    """What the provider charges, in dollars for a million tokens; by default, what genai-prices lists."""
    cache_marks: bool | None = None
    """Whether to mark the end of a shared context for the provider's prompt cache."""
    stop_reasons: Annotated[tuple[str, ...], OneOrMore] | None = None
    """The server's own finish reasons for a reply that ended whole."""

    @field_validator("model", "tokenizer", "adapter")
    @classmethod
    def _resolve_local_folder(cls, name: str, info: ValidationInfo) -> str:
        """Make a name absolute if it is a folder beside the models file. Any other name is left as an id."""
        if info.field_name == "model" and info.data.get("backend") in (*PROVIDERS, LOGGED):
            return name  # This is the server's name for it.
        folder = resolve_path(name, info)
        return str(folder.resolve()) if folder.is_dir() else name

    @field_validator("chat_template")
    @classmethod
    def _resolve_template_path(cls, name: str, info: ValidationInfo) -> str:
        return NO_TEMPLATE if name.lower() == NO_TEMPLATE else str(resolve_path(name, info))

    @field_validator("reasoning_markers", "answer_markers", mode="before")
    @classmethod
    def _require_opener_and_closer(cls, pair: Any) -> Any:
        if not isinstance(pair, list | tuple) or len(pair) != 2 or not pair[1]:
            raise ValueError('should be ["OPENER", "CLOSER"]. The opener is "" if the model writes none.')
        return pair

    @field_validator("load")
    @classmethod
    def _validate_load(cls, load: dict[str, Any]) -> dict[str, Any]:
        if name := _find_secret_key(load):
            raise ValueError(f"{name} here would be stored with every run. Set HF_TOKEN in the environment.")
        if "revision" in load:
            raise ValueError("revision goes beside load, not inside it.")
        return load

    @field_validator("base_url")
    @classmethod
    def _validate_base_url(cls, url: str) -> str:
        return checked_url(url)

    @field_validator("api_key_env")
    @classmethod
    def _require_variable_name(cls, name: str) -> str:
        """Refuse a value that looks like an API key, since it would be stored with every run."""
        if not re.fullmatch(r"\$?[A-Za-z_]\w{0,63}", name) or (len(name) > 24 and not name.isupper()):
            raise ValueError("should be the name of an environment variable, such as MY_KEY, never the key.")
        return name.removeprefix("$")

    @field_validator("params")
    @classmethod
    def _validate_params(cls, params: dict[str, Any]) -> dict[str, Any]:
        if name := _find_secret_key(params):
            raise ValueError(f"{name} would be stored with every run. Name a variable in api_key_env.")
        for name in params:
            if name in ("model", "messages", "system", "stream", "n", "max_tokens", "max_completion_tokens"):
                raise ValueError(f"attnprobe sets {name} itself. Remove it from params.")
        return params

    @model_validator(mode="after")
    def _refuse_ignored_keys(self) -> Self:
        """Refuse a key that this entry's backend would ignore."""
        if self.api and self.served and self.backend not in RESPONSES_APIS:
            raise ValueError(f"api would have no effect with backend: {self.backend}. Remove it.")
        if self.served:
            local_settings = {
                "adapter": self.adapter,
                "rope": self.rope,
                "load": self.load.keys() - {"trust_remote_code"},
                "chat_template: none": self.chat_template == NO_TEMPLATE,
            }
            ignored = [key for key, value in local_settings.items() if value]
            advice = "Set it where the server is started"
        else:
            ignored = [key for key in SERVED_KEYS if getattr(self, key) != self._default(key)]
            advice = f"Set backend: {' or '.join(PROVIDERS)}, or remove it"
        if ignored:
            raise ValueError(f"{ignored[0]} would have no effect with backend: {self.backend}. {advice}.")
        return self

    @classmethod
    def _default(cls, key: str) -> object:
        return cls.model_fields[key].get_default(call_default_factory=True)

    @property
    def served(self) -> bool:
        """Return whether the model is behind a chat API, and not in this process."""
        return self.backend in PROVIDERS

    @property
    def logged(self) -> bool:
        """Return whether the entry stands for the replies that the logs already hold, and not for a model."""
        return self.backend == LOGGED

    def can(self, ability: Ability) -> bool:
        """Return whether the entry's backend has that ability, without importing the backend."""
        return not self.served and ability in ENGINES[self.backend].abilities

    @property
    def markers(self) -> list[Marker]:
        """Return the entry's own markers of reasoning and of the answer, without the built-in `MARKERS`."""
        markers = []
        if self.reasoning_markers:
            markers.append(Marker("reasoning", *self.reasoning_markers))
        if self.answer_markers:
            markers.append(Marker("answer", *self.answer_markers))
        return markers

    @property
    def trust_remote_code(self) -> bool:
        return self.load.get("trust_remote_code") is True


def _find_secret_key(value: Any) -> str | None:
    """Return the first key, at any depth of JSON data, that is named like a credential."""
    if isinstance(value, dict):
        for key in value:
            if SECRET_NAME.fullmatch(key):
                return key
        return _find_secret_key(list(value.values()))
    if isinstance(value, list):
        for item in value:
            if key := _find_secret_key(item):
                return key
    return None


def checked_url(url: str) -> str:
    """Return a server's address without a final slash. Raises ValueError if it is malformed or may hold a secret."""
    parts = urlsplit(url.strip())
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should be an address such as http://127.0.0.1:8000/v1.")
    if parts.username or parts.password or parts.query:
        raise ValueError("a password or a query here would be stored with every run. Use api_key_env.")
    return parts.geturl().rstrip("/")


class ModelsFile(ConfigModel):
    """The whole of a models file."""

    models: dict[str, ModelEntry] = Field(min_length=1)
    """The models, by the names that commands call them."""


def load_models(path: Path) -> dict[str, ModelEntry]:
    """Read a models file, and return its entries by name. Raises InputError for any mistake in it."""
    return load_yaml(path, ModelsFile, _retype_passed_on_values).models


def _retype_passed_on_values(node: yaml.Node, level: int = 0) -> None:
    """Give YAML's own types to the values that other libraries read, so that `false` there does not stay text.

    `level` is 0 for the file, 1 for its `models` and 2 for an entry.
    """
    if isinstance(node, yaml.SequenceNode):  # It lists the mappings that a merge key (<<) names.
        for item in node.value:
            _retype_passed_on_values(item, level)
    elif isinstance(node, yaml.MappingNode):
        for index, (key, value) in enumerate(node.value):
            name = canonical_key(key.value)
            is_numeric_key = name in ("context_window", "max_tokens", "timeout")
            # Only YAML reads such numbers as 1.0e+6, 0x40 and 10:00.
            is_yaml_number = is_numeric_key and re.search("[ex:]", str(value.value))
            if level == 2 and (name in PASSED_ON_KEYS or is_yaml_number):
                node.value[index] = key, with_yaml_types(value)
            else:
                _retype_passed_on_values(value, level if key.value == "<<" else level + 1)


def require_scorable_start(score_first: int | None, entry: ModelEntry) -> None:
    """Raise InputError if the entry's `max_tokens` contradicts `score_first`, at which a suite cuts each reply."""
    if score_first and entry.max_tokens not in (None, score_first):
        raise InputError(
            f"The suite has score_first: {score_first}, and the entry of {entry.model} has max_tokens: "
            f"{entry.max_tokens}, so its replies would not be cut there. Remove one of them."
        )
