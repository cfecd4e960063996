"""The settings of how a conversation becomes a prompt, and how an answer is read."""

import contextlib
import json
from typing import Annotated, Any

from pydantic import AfterValidator, ValidatorFunctionWrapHandler, field_validator

from splitserve.config.fields import BOOLEANS, Settings, from_yaml
from splitserve.config.sources import Unquoted

# As `text/formats/known.py` names the formats.
TOOL_CALL_PARSERS = (
    *("deepseek_v3", "deepseek_v31", "deepseek_v32", "deepseek_v4", "deepseek_v41", "glm45"),
    *("glm47", "hermes", "kimi_k2", "lfm2", "llama3", "llama3_json", "llama4_json"),
    *("llama4_pythonic", "minimax_m2", "mistral", "openai", "pythonic", "qwen3_coder"),
    *("qwen3_json", "qwen3_xml", "smollm2"),
)
REASONING_PARSERS = (
    *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47", "kimi_k2"),
    *("minimax_m2", "mistral", "nemotron_v3", "olmo3", "openai_gptoss", "qwen3", "step3"),
    "step3p5",
)


def is_template(text: str) -> bool:
    """And not the name of a file that holds one."""
    return "{{" in text or "{%" in text


def _auto_or(names: tuple[str, ...]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in ("auto", *names):
            raise ValueError(f"it must be auto or one of {', '.join(names)}")
        return name

    return AfterValidator(check)


class ChatSettings(Settings):
    """Chat"""

    chat_template: str | None = None
    """A Jinja template to use instead of the model's: a file, or the template itself."""
    default_chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    """Variables of the chat template, as JSON. A request's `chat_template_kwargs` win over them."""
    tool_call_parser: Annotated[str, _auto_or(TOOL_CALL_PARSERS)] = "auto"
    """The format of the model's tool calls, by vLLM's name. `auto` takes it from the template."""
    reasoning_parser: Annotated[str, _auto_or(REASONING_PARSERS)] = "auto"
    """The format of the model's reasoning, by vLLM's name. `auto` takes it from the template."""

    @field_validator("chat_template", mode="wrap")
    @classmethod
    def _may_have_braces(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        """In any other setting, they are a placeholder that nothing expanded."""
        return value if isinstance(value, str) and is_template(value) else check(value)

    @field_validator("reasoning_parser", mode="before")
    @classmethod
    def _sets_reasoning_apart(cls, name: object) -> object:
        if name == "minimax_m2_append_think":
            raise ValueError(
                "reasoning is never left in `content`; use minimax_m2, and have clients read "
                "`reasoning_content` and send it back"
            )
        return name

    @field_validator("default_chat_template_kwargs", mode="before")
    @classmethod
    def _read_variables(cls, value: object) -> object:
        if isinstance(value, str):
            with contextlib.suppress(ValueError):
                return json.loads(value)
        return _typed(from_yaml(value))


def _typed(value: object) -> object:
    """Our YAML leaves every scalar as text, and to a template the text "false" is true."""
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    with contextlib.suppress(ValueError):
        if isinstance(number := json.loads(value.lower()), int | float):
            return number
    return BOOLEANS.get(value.lower(), str(value))
