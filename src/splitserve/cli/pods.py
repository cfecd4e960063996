"""The commands that only the chart's pods run."""

from typing import Annotated

import typer

from splitserve.cli.flags import with_config
from splitserve.cli.lifetime import stoppable, without_torch
from splitserve.config import Config


@with_config
def node(
    config: Config, head: Annotated[bool, typer.Option("--head", help="Be Ray's head.")] = False
) -> None:
    """Run a pod's Ray node. SIGTERM drains its worker."""
    from splitserve.control.children import no_descendant_left
    from splitserve.control.pods.node import run_node

    with stoppable(), no_descendant_left():
        run_node(config, head)


@with_config
def download(config: Config) -> None:
    """Fetch the model, and any draft model, into the hub's cache."""
    without_torch()
    from splitserve.models.checkpoint import fetch_checkpoint

    for model, revision in ((config.spec_model, None), (config.model, config.revision)):
        if model:
            print(f"{model} is in {fetch_checkpoint(model, revision)}", flush=True)
