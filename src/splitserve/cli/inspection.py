"""The `inspect` command."""

import functools
import json
from typing import Annotated

from typer import Argument, Exit, Option

from splitserve.cli.flags import with_config
from splitserve.config import Config
from splitserve.core.errors import SplitserveError

_SETTINGS = (
    *("revision", "dtype", "quantization", "model_impl", "kv_cache_dtype", "block_size"),
    *("max_model_len", "tensor_parallel_size"),
    *("chat_template", "tool_call_parser", "reasoning_parser"),
)


@functools.partial(with_config, names=_SETTINGS)
def inspect(
    config: Config,
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, or a folder.")],
    as_json: Annotated[bool, Option("--json", help="Print the answer as JSON.")] = False,
) -> None:
    """Say how a model would be served, with no weights read. Exits with 1 if it would not be."""
    from splitserve.loadtest.report.display import show
    from splitserve.tools.inspection import report
    from splitserve.tools.inspection.facts import read_facts

    try:
        facts = read_facts(config.model_copy(update={"model": model}))
    except Exception as error:  # transformers' code for a model may raise anything
        cause = str(error) if isinstance(error, SplitserveError) else f"reading it raised {error!r}"
        reason = " ".join(cause.split())
        if not as_json:
            raise SplitserveError(f"{model} would not be served: {reason}") from None
        print(json.dumps({"model": model, "served": False, "reason": reason}, indent=2))
        raise Exit(1) from None
    if as_json:
        print(json.dumps(report.as_json(facts), indent=2))
    else:
        show(*report.as_tables(facts))
