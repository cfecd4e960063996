"""What a setting is made of: its type, its description and its traits."""

import enum
import re
from typing import Annotated, Any

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from splitserve.config.sources import check_expanded, check_known, describe_error, parse_yaml

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Trait(enum.StrEnum):
    # Workers read it, so a change restarts them.
    WORKER = enum.auto()
    # Its value never appears in an error or in the configuration's version.
    SECRET = enum.auto()
    # It protects something and is off by default. A blank is refused, because a blank is most
    # often a value that failed to arrive.
    GUARD = enum.auto()
    # It is a name, so it may be any word, even `no` or `true`.
    NAME = enum.auto()


def setting(default: Any, *traits: Trait) -> Any:
    """The default of a setting that has traits."""
    return Field(default, json_schema_extra={"traits": [*traits]})


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def is_boolean(value: object) -> bool:
    return str(value).lower() in BOOLEANS


def matching(pattern: str, problem: str) -> AfterValidator:
    """Refuses text that is neither empty nor a match for the pattern."""

    def check(text: str) -> str:
        if text and not re.fullmatch(pattern, text, re.DOTALL):
            raise ValueError(problem)
        return text

    return AfterValidator(check)


def from_yaml(value: object) -> object:
    """A flag or a variable holds a map or a list as YAML text."""
    try:
        return parse_yaml(value) if isinstance(value, str) else value
    except yaml.YAMLError as error:
        raise ValueError(describe_error(error)) from None


def from_list_or_commas(value: object) -> object:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return [part.strip() for part in value.split(",")]
    return from_yaml(value)


def _whole_number(value: object) -> object:
    """Reads hexadecimal, binary and exponents. A leading zero does not make a number octal."""
    if isinstance(value, str):
        if re.fullmatch(r"0x[0-9a-fA-F]+(_[0-9a-fA-F]+)*|0b[01]+(_[01]+)*", value):
            return int(value, 0)
        if re.fullmatch(r"[0-9]+(\.[0-9]*)?[eE][+-]?[0-9]+", value):
            return float(value)
    return value


WHOLE = BeforeValidator(_whole_number)  # put it after the bounds, or the JSON schema loses them
Count = Annotated[int, Field(ge=0), WHOLE]
Positive = Annotated[int, Field(ge=1), WHOLE]
Amount = Annotated[float, Field(gt=0)]
Timeout = Annotated[float, Field(ge=1, le=86_400)]
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")]


class Settings(BaseModel):
    """The settings of one subject. Each field is a flag, a variable and a YAML key.

    A subclass's docstring is its heading in the reference, and a field's is its entry there and in
    --help. Where None stands for something, end that docstring with "Default: ...".
    """

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        hide_input_in_errors=True,
        use_attribute_docstrings=True,
        defer_build=True,  # most subclasses are only parts of Config, and never validate alone
    )

    @classmethod
    def names_with(cls, trait: Trait) -> set[str]:
        return {name for name, field in cls.model_fields.items() if trait in _traits(field)}

    @field_validator("*", mode="before")
    @classmethod
    def _is_meant(cls, value: object, info: ValidationInfo) -> object:
        """Nobody means `admin_token: off` or `admin_token: ${TOKEN}` as those very tokens."""
        field = cls.model_fields[info.field_name or ""]
        if isinstance(value, str):
            check_expanded(value)
        takes_boolean = field.annotation is bool or Trait.NAME in _traits(field)
        if is_boolean(value) and not takes_boolean:
            raise ValueError("it does not take a boolean")
        return value


class Entry(Settings):
    """The value under one name in a setting that is a map, such as one pool of `pools`."""

    model_config = ConfigDict(defer_build=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: object) -> object:
        if isinstance(values, dict):
            values = {str(key).replace("-", "_"): value for key, value in values.items()}
            for key, value in values.items():
                if value is None and key not in cls.model_fields:  # as in {api_keys: KEY1, KEY2}
                    raise ValueError("an unknown key has no value; a list is written [a, b]")
                check_known(key, cls.model_fields, f"key of a {cls.__name__.lower()}")
        return values


def _traits(field: FieldInfo) -> list[Trait]:
    extra: Any = field.json_schema_extra
    return list(extra["traits"]) if extra else []
