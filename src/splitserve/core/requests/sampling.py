"""What a client may ask for. Every protocol parses into these, so all refuse the same things."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar

import orjson
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.json_limits import check_depth, load_json
from splitserve.core.requests.unknown_fields import UnknownFieldError, check_ignorable
from splitserve.core.retention import LONGEST_KEEP_S
from splitserve.core.sampling_params import SPECS, TYPES

Model = TypeVar("Model", bound=BaseModel)
Value = TypeVar("Value")
MAX_ANSWERS = 1024  # prompts times n
MAX_BAD_WORDS = 1024
MAX_CHOICES = 65_536  # more than fit in a grammar
MAX_KEYS = 1024
MAX_TOKEN_IDS = 2**20  # in one list
_UNIT_S = {"s": 1.0, "m": 60.0, "h": 3600.0}
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
_BadWord = Annotated[str, Field(min_length=1, max_length=256)]
_Bias = dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]]


def _from_json_text(value: object) -> object:
    try:
        return load_json(value.encode()) if isinstance(value, str) else value
    except orjson.JSONDecodeError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _bounded(value: Value) -> Value:
    """pydantic would write an error for each bad entry, for seconds. Lists have `fail_fast`."""
    if isinstance(value, dict) and len(value) > MAX_KEYS:
        raise ValueError(f"it has {len(value):,} keys; the limit is {MAX_KEYS:,}")
    return value


def _whole(value: object) -> object:
    """Many languages have one kind of number, and write 20 as 20.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Integer = Annotated[int, BeforeValidator(_whole)]
Schema = Annotated[dict[str, Any], AfterValidator(check_depth)]
JsonObject = Annotated[Schema, BeforeValidator(_from_json_text)]  # gRPC sends it as text


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, values: object) -> object:
        if isinstance(values, dict):
            return {name: value for name, value in _bounded(values).items() if value is not None}
        return values


class Tolerant(Strict):
    """It ignores unknown keys, which SDKs and frameworks add for other servers."""

    model_config = ConfigDict(extra="ignore")
    unsupported: ClassVar[Mapping[str, str]] = {}  # keys that would change the answer, with advice
    without_effect: ClassVar[frozenset[str]] = frozenset()  # known keys that would not

    @classmethod
    def known_keys(cls) -> set[str]:
        return {field.alias or name for name, field in cls.model_fields.items()}

    @model_validator(mode="before")
    @classmethod
    def _note_unknown(cls, values: object, info: ValidationInfo) -> object:
        if not isinstance(values, dict):
            return values
        known = cls.known_keys()
        names = _bounded(values).keys() - known - cls.without_effect
        if unknown := {name: values[name] for name in sorted(names) if values[name] is not None}:
            check_ignorable(unknown, known, cls.unsupported)
            if info.context is not None:
                info.context.update(unknown.keys() - cls.unsupported.keys())
        return values


class StructuredOutputs(Tolerant):
    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        ("structural_tag", "whitespace_pattern", "disable_additional_properties"), ""
    )
    without_effect = frozenset({"disable_any_whitespace", "disable_fallback"})
    json_schema: JsonObject | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=MAX_CHOICES, fail_fast=True)
    grammar: str | None = Field(None, min_length=1)

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        if sum(value is not None and value is not False for _, value in self) != 1:
            raise ValueError("set exactly one of json, json_object, regex, choice and grammar")
        return self


class CacheControl(Tolerant):
    """Asks that the prompt be kept in the cache, up to the message or the tool that has this."""

    without_effect = frozenset({"scope"})
    type: Literal["ephemeral"] = "ephemeral"
    ttl: str = Field("5m", pattern=r"^[0-9]{1,6}[smh]$")

    @property
    def keep_s(self) -> float:
        return min(int(self.ttl[:-1]) * _UNIT_S[self.ttl[-1]], LONGEST_KEEP_S)


class _Lengths(Strict):
    max_tokens: Integer | None = Field(None, ge=0)
    min_tokens: Integer = Field(0, ge=0)


def _declared_fields() -> dict[str, Any]:
    return {
        name: (
            Integer if TYPES[name] is int else float,
            Field(spec.default, ge=spec.minimum, le=spec.maximum),
        )
        for name, spec in SPECS.items()
    }


if TYPE_CHECKING:  # a type checker cannot follow create_model
    _WithParams = _Lengths
else:
    _WithParams = create_model("_WithParams", __base__=_Lengths, **_declared_fields())


class RequestOptions(_WithParams):
    """Beside these fields, it has one for each of `SamplingParams`."""

    logit_bias: Annotated[_Bias, BeforeValidator(_bounded)] = Field(default_factory=dict)
    bad_words: list[_BadWord] = Field(
        default_factory=list, max_length=MAX_BAD_WORDS, fail_fast=True
    )
    allowed_token_ids: list[int] | None = Field(None, max_length=MAX_TOKEN_IDS, fail_fast=True)
    seed: Integer | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopString] = Field(default_factory=list, max_length=32)
    stop_token_ids: list[Integer] = Field(default_factory=list, max_length=256)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Integer | None = Field(None, ge=-1)
    cache_salt: str = Field("", max_length=1024)
    prompt_cache_key: str = Field("", max_length=1024)
    prompt_cache_retention: Literal["in_memory", "in-memory", "24h"] | None = None
    cache_control: CacheControl | None = None
    n: Integer = Field(1, ge=1, le=128)
    logprobs: bool = False
    top_logprobs: Integer = Field(0, ge=0, le=20)
    prompt_logprobs: Integer | None = Field(None, ge=0, le=20)
    echo: bool = False
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)
    structured_outputs: StructuredOutputs | None = None
    prompt_version: str = Field("", max_length=64, pattern=r"^[A-Za-z0-9_.:/@+-]*$")
    prefer_handoff: bool = False
    priority: Integer = Field(0, ge=-(2**63), lt=2**63)

    @property
    def is_streamed(self) -> bool:
        return True

    @property
    def is_resumable(self) -> bool:
        return self.is_streamed

    @property
    def scores_prompt(self) -> bool:
        return self.prompt_logprobs is not None or (self.echo and self.logprobs)

    @property
    def prompt_top_logprobs(self) -> int:
        return max(self.prompt_logprobs or 0, self.top_logprobs if self.echo else 0)

    @property
    def most_top_logprobs(self) -> int:
        """A worker lists the same number beside the prompt's tokens as beside the answer's."""
        return max(self.prompt_logprobs or 0, self.top_logprobs)

    def max_tokens_within(self, room: int) -> int | None:
        """Its `max_tokens`, where the prompt leaves so much room. More than that is refused."""
        return self.max_tokens

    def spelling(self, name: str) -> str:
        """What the client called a parameter, for errors."""
        return name

    @field_validator("stop", mode="before", json_schema_input_type=StopString | list[StopString])
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class TokenIds(Strict):
    ids: list[int]
    field: str  # what the client calls them


def check_count(field: str, count: int, limit: int, what: str = "entries") -> None:
    if count > limit:
        raise InvalidRequestError(
            f"{field}: it has {count:,} {what}; the limit is {limit:,}", field
        )


def parse(model: type[Model], values: dict[str, Any], ignored: set[str] | None = None) -> Model:
    """Adds to `ignored` the unknown keys that it passes over."""
    try:
        return model.model_validate(values, context=ignored)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        place, cause = first["loc"], first.get("ctx", {}).get("error")
        if isinstance(cause, UnknownFieldError):
            place += (cause.name,)
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in place)[1:]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if first["type"] == "extra_forbidden":
            problem = "this parameter is not supported"
        elif isinstance(first["input"], str | int | float):
            problem += f" (got {str(first['input'])[:40]!r})"
        field = str(place[0])[:80] if path else None
        raise InvalidRequestError(f"{path[:80] or 'the request'}: {problem}", field) from None
