"""The commands that talk to a running cluster."""

import json
import sys
from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from splitserve.config import Config, load_config
from splitserve.errors import InvalidRequestError, SplitserveError, UnavailableError
from splitserve.outputs import Completion, join_chunks

if TYPE_CHECKING:
    from splitserve.client import Client, Prompt, Sampling

Address = Annotated[str, typer.Option(help="The router's gRPC host:port. Default: as up's.")]
MaxTokens = Annotated[int | None, typer.Option(help="Default: as many as fit.")]
Temperature = Annotated[float, typer.Option(help="0 is greedy.")]
Seed = Annotated[int | None, typer.Option(help="Makes a sampled answer repeatable.")]


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to answer, or - for standard input.")],
    raw: Annotated[bool, typer.Option("--raw", help="Continue it, with no chat template.")] = False,
    address: Address = "",
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.0,
    seed: Seed = None,
) -> None:
    """Stream one answer. How it was served goes to standard error."""
    text = sys.stdin.read() if prompt == "-" else prompt
    sampling: Sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with _client(address) as client:
        stream_answer(client, text if raw else [{"role": "user", "content": text}], sampling)


def chat(
    system: Annotated[str, typer.Option(help="A system prompt.")] = "",
    address: Address = "",
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    seed: Seed = None,
) -> None:
    """Hold a conversation. Ctrl-C drops an answer, and Ctrl-D leaves."""
    messages = [{"role": "system", "content": system}] if system else []
    sampling: Sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with _client(address) as client:
        while True:
            try:
                question = {"role": "user", "content": input("> ")}
            except EOFError:
                return print()
            if not question["content"].strip():
                continue
            try:
                answer = stream_answer(client, [*messages, question], sampling)
            except KeyboardInterrupt:
                print()
            except InvalidRequestError as error:
                print(f"error: {error}", file=sys.stderr)
            else:
                messages += [question, {"role": "assistant", "content": answer.text}]


def status(
    url: Annotated[str, typer.Option(help="The router's HTTP address. Default: as up's.")] = "",
    admin_token: Annotated[str, typer.Option(help="Default: SPLITSERVE_ADMIN_TOKEN.")] = "",
    as_json: Annotated[bool, typer.Option("--json", help="Print /admin/status as it is.")] = False,
) -> None:
    """Show each worker's state, load and pool."""
    import httpx
    from rich.console import Console
    from rich.table import Table

    from splitserve.network import is_loopback

    config = load_config({"admin_token": admin_token or None})
    url = url or _local_address(config, config.http_port)
    url = url.rstrip("/") if "://" in url else f"http://{url}"
    headers = {"authorization": f"Bearer {config.admin_token}"} if config.admin_token else {}
    try:
        use_proxy = not is_loopback(httpx.URL(url).host)
        response = httpx.get(f"{url}/admin/status", headers=headers, trust_env=use_proxy)
        content = response.json()
        if response.is_error:
            raise SplitserveError(f"{url}: {content['error']['message']}")
        workers = content["workers"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise UnavailableError(f"no router answers HTTP at {url}: {error}") from None
    except (ValueError, LookupError, TypeError):
        raise SplitserveError(f"{url} is not a splitserve router") from None
    if as_json:
        return print(json.dumps(content, indent=2))
    columns = ("id", "role", "state", "pid", "transport", "running", "waiting")
    table = Table(*columns, "blocks in use/cached/total", box=None, pad_edge=False)
    for worker in workers:
        blocks = "{in_use}/{cached}/{total}".format(**worker["blocks"])
        table.add_row(*("-" if worker[c] is None else str(worker[c]) for c in columns), blocks)
    Console(width=200, markup=False).print(content["model"], table, highlight=False)


def stream_answer(client: "Client", prompt: "Prompt", sampling: "Sampling") -> Completion:
    chunks = []
    with closing(client.stream(prompt, **sampling)) as stream:
        for chunk in stream:
            print(chunk.reasoning_content, end="", flush=True, file=sys.stderr)
            print(chunk.text, end="", flush=True)
            chunks.append(chunk)
    print(flush=True)
    completion = join_chunks(chunks)
    print(_explain(completion), file=sys.stderr)
    return completion


def _explain(completion: Completion) -> str:
    usage, route = completion.usage, completion.route
    path = f"{route.decode_worker} (prefill {route.prefill_ms:.0f} ms, no hand-off)"
    if route.transferred_tokens and route.prefill_worker in (None, route.decode_worker):
        path = path.replace("no hand-off", f"{route.transferred_tokens:,} tokens from a peer")
    elif route.transferred_tokens:
        path = (
            f"{route.prefill_worker} (prefill {route.prefill_ms:.0f} ms) -> hand-off of "
            f"{route.transferred_tokens:,} tokens ({route.transfer_ms:.1f} ms) -> "
            f"{route.decode_worker}"
        )
    return (
        f"[{route.shape}] {usage.prompt_tokens:,} tokens in ({usage.cached_tokens:,} cached), "
        f"{usage.completion_tokens:,} out: {path}"
    )


def _client(address: str) -> "Client":
    from splitserve.client import Client

    config = load_config({})
    return Client(address or _local_address(config, config.grpc_port))


def _local_address(config: Config, port: int) -> str:
    from splitserve.network import join_address, reachable_host

    return join_address(reachable_host(config.host), port)
