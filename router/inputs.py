"""What a client may ask for. Both fronts parse into these, so they refuse the same things."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from splitserve.errors import InvalidRequestError

Model = TypeVar("Model", bound=BaseModel)
MAX_MESSAGES = 16_384
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)


class Sampling(Strict):
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: list[StopString] = Field([], max_length=32)
    stop_token_ids: list[int] = Field([], max_length=256)
    ignore_eos: bool = False
    n: int = Field(1, ge=1, le=128)

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value


class Message(BaseModel):
    """Other keys, such as `name` and `tool_calls`, are the chat template's business."""

    model_config = ConfigDict(extra="allow", strict=True, frozen=True)

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _developer_is_system(cls, value: object) -> object:
        return "system" if value == "developer" else value

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, value: Any) -> object:
        if not isinstance(value, list):
            return "" if value is None else value
        for part in value:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind != "text" or not isinstance(part.get("text"), str):
                raise ValueError(f"only text parts are supported, not {kind!r}")
        return "\n".join(part["text"] for part in value)


class Chat(Strict):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES)


class TokenIds(Strict):
    ids: list[int]
    field: str  # what the client calls them


Prompt = str | Chat | TokenIds


def parse(model: type[Model], values: dict[str, Any]) -> Model:
    try:
        return model.model_validate(values)
    except ValidationError as error:
        first = error.errors(include_url=False)[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])[1:]
        problem = first["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if first["type"] == "extra_forbidden":
            problem = "this parameter is not supported"
        elif isinstance(first["input"], str | int | float):
            problem += f" (got {str(first['input'])[:40]!r})"
        raise InvalidRequestError(f"{path[:80]}: {problem}", str(first["loc"][0])[:80]) from None
