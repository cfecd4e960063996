"""Gives a command a flag for each setting, so that flags cannot drift from the configuration."""

import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from splitserve.config import Config, load_config
from splitserve.config.sources import flag_name
from splitserve.telemetry.logs import configure_logging


def with_config(
    command: Callable[..., None], names: Collection[str] = tuple(Config.model_fields)
) -> Callable[..., None]:
    """The command's first parameter becomes `--config` and those flags, and receives a Config."""

    @functools.wraps(command)
    def run(config_file: Path | None, **values: Any) -> None:
        flags = {name: values.pop(name) for name in names}
        if wants_file:
            values["config_file"] = config_file
        config = load_config(flags, config_file)
        configure_logging(config)
        command(config, **values)

    file_option = typer.Option("--config", help="A YAML file of settings.")
    options: dict[str, Any] = {"config_file": Annotated[Path | None, file_option]}
    for name in names:
        field = Config.model_fields[name]
        # All but switches are taken as text: Config parses it, as it does a variable's.
        kind = bool if field.annotation is bool else str
        options[name] = Annotated[kind | None, _option(name, field)]
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [
        inspect.Parameter(n, keyword, default=None, annotation=a) for n, a in options.items()
    ]
    own = list(inspect.signature(command).parameters.values())[1:]
    wants_file = any(parameter.name in options for parameter in own)
    own = [parameter for parameter in own if parameter.name not in options]
    parameters = [parameter.replace(kind=keyword) for parameter in own] + parameters
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _option(name: str, field: FieldInfo) -> Any:
    text = " ".join((field.description or "").replace("`", "").split())
    if field.annotation is bool:
        return typer.Option(flag_name(name), help=text)
    if field.default not in (None, {}, ()):
        text += f" Default: {field.default}."
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    return typer.Option(flag_name(name), help=text, metavar="|".join(choices) or "VALUE")
