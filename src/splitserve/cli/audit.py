"""The command that finds what keeps prompts from sharing a prefix."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from splitserve.config import Config, load_config


def _option(name: str) -> Any:
    field = Config.model_fields[name]
    default = "" if field.default is None else f" Default: {field.default}."
    return Option(help=f"{field.description}{default}")


def audit(
    prompts: Annotated[
        Path,
        Argument(metavar="PROMPTS.jsonl", help="An OpenAI request or a JSON string on each line."),
    ],
    config_file: Annotated[Path | None, Option("--config", help="A YAML file of settings.")] = None,
    model: Annotated[str | None, _option("model")] = None,
    revision: Annotated[str | None, _option("revision")] = None,
    block_size: Annotated[int | None, _option("block_size")] = None,
) -> None:
    """Show where prompts stop sharing a prefix, and what it costs."""
    flags = {"model": model, "revision": revision, "block_size": block_size}
    config = load_config(flags, config_file)

    from splitserve.tools.audit.command import audit_file

    print(audit_file(prompts, config))
