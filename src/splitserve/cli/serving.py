"""The commands that run the cluster, or one part of it."""

import asyncio
import contextlib
import os
import secrets
import sys
from typing import Annotated

import typer
import yaml

from splitserve.cli.flags import with_config
from splitserve.cli.lifetime import run_until_stopped, stoppable, without_torch
from splitserve.cli.vllm.startup import read_serve
from splitserve.config import Config, Role
from splitserve.config.fields import Trait
from splitserve.core.errors import StartupError
from splitserve.launch.progress import StartupProgress
from splitserve.telemetry.logs import configure_logging


@with_config
def up(
    config: Config,
    sample: Annotated[
        bool, typer.Option("--sample", help="Once ready, stream one answer with a hand-off.")
    ] = False,
) -> None:
    """Run a whole cluster on this machine, until Ctrl-C. SIGTERM lets open requests end first."""
    _run_cluster(config, sample)


def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL [FLAGS]", help="A hub name or a folder, and any flags."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only print the settings, as YAML for --config.")
    ] = False,
) -> None:
    """Run a cluster on this machine from a `vllm serve` command line.

    It takes vLLM's flags and --config file, and every setting that `up --help` lists. All that it
    cannot honour is listed in one message, before anything is loaded. There is one worker, which
    does both prefill and decode, unless you add --prefill N --decode N.
    """
    config, variables, notes = read_serve(words or (), os.environ)
    for note in notes:
        print(f"{note}.", file=sys.stderr)
    if dry_run:
        secret = Config.names_with(Trait.SECRET)
        shown = config.model_dump(mode="json", exclude_unset=True, exclude=secret)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
        for name in sorted(secret & config.model_fields_set):
            print(f"{name}:  # a secret, which is not shown")
        return
    os.environ.update(variables)
    configure_logging(config)
    _run_cluster(config, sample=False)


def _run_cluster(config: Config, sample: bool) -> None:
    without_torch()
    with stoppable(), contextlib.closing(StartupProgress()) as progress:
        from splitserve.cli.sample import show_sample
        from splitserve.launch.local import local_cluster

        with local_cluster(config, progress) as cluster:

            async def on_ready() -> None:
                progress.note(f"Ready: gRPC on {cluster.grpc_address}, HTTP on {cluster.http_url}")
                if sample:
                    await asyncio.to_thread(show_sample, config, cluster.grpc_address)

            draining = asyncio.Event()
            run_until_stopped(cluster.serve(on_ready, draining), draining)


@with_config
def controller(config: Config) -> None:
    """Keep the workers alive on Ray.

    With --ray-address they outlive this command, and the next one adopts them. Without it they
    run on a private Ray and end with this command: SIGTERM drains them first, Ctrl-C does not.
    """
    from splitserve.control.children import no_descendant_left
    from splitserve.control.ray_runtime import ray_runtime

    with stoppable(), no_descendant_left(), contextlib.ExitStack() as stack:
        home = None
        if config.ray_cluster:
            from splitserve.control.pods.api import ClusterApi
            from splitserve.control.pods.node import pod_node

            api = ClusterApi(config.ray_cluster)
            home = stack.enter_context(pod_node(config)).home  # a Ray driver needs a node
        stack.enter_context(ray_runtime(config.ray_address, "splitserve", home))
        from splitserve.control.controller import Controller  # only now may Ray be imported

        if config.ray_cluster:
            from splitserve.control.pods.backend import PodBackend

            control = Controller(config, PodBackend(config, api))
        else:
            from splitserve.control.ray_backend import RayBackend

            progress = stack.enter_context(contextlib.closing(StartupProgress()))
            if not config.ray_address:
                progress.note("No --ray-address, so the workers will end with this command")
            control = Controller(config, RayBackend(config, progress.phase))
        draining = None if config.ray_address else asyncio.Event()
        run_until_stopped(control.run(draining), draining)


@with_config
def worker(
    config: Config,
    role: Annotated[Role, typer.Option(help="Its profile.")] = "colocated",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 0,
    name: Annotated[str, typer.Option(help="Its id in routes. Default: a random one.")] = "",
    pool: Annotated[str, typer.Option(help="One of --pools, which then sets its role.")] = "",
) -> None:
    """Run one worker without Ray, for a router's --worker-addresses."""
    if config.host in ("0.0.0.0", "::"):
        raise StartupError("a worker tells peers its --host, so that must be one address")
    if pool and pool not in config.pools:
        raise StartupError(
            f"--pool {pool} is not among the pools: {', '.join(config.pools) or 'none'}"
        )
    with stoppable():
        from splitserve.rpc.channels import Channels

        Channels(config).check(config.host)
        from splitserve.rpc.network import check_port
        from splitserve.worker.loading import load_engine
        from splitserve.worker.server import serve_worker
        from splitserve.worker.slot import WorkerSlot

        port = check_port(config.host, port, "--port")
        name = name or f"{pool or role}-{secrets.token_hex(3)}"
        if pool:
            role = config.pools[pool].role
        slot = WorkerSlot(
            id=name, role=role, pool=pool, host=config.host, port=port, ranks=config.ranks(role)
        )

        def report(phase: str) -> None:
            print(f"{name}: {phase}", flush=True)

        def on_ready(address: str) -> None:
            report(f"ready on {address}")

        loaded = load_engine(config, slot, report)
        draining = asyncio.Event()
        run_until_stopped(serve_worker(config, slot, loaded, on_ready, draining), draining)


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
    from splitserve.models.checkpoint import fetch_checkpoint, fetch_drafter

    if drafter := config.spec_model:
        print(f"{drafter} is in {fetch_drafter(drafter, config.spec_method)}", flush=True)
    print(f"{config.model} is in {fetch_checkpoint(config.model, config.revision)}", flush=True)
