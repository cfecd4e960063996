"""The commands that ask a running cluster for answers."""

import sys
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from splitserve.cli.admin import CaCerts
from splitserve.config import Config, load_config
from splitserve.core.errors import InvalidRequestError
from splitserve.core.outputs import Completion, join_chunks
from splitserve.rpc.network import join_address, reachable_host

if TYPE_CHECKING:
    from splitserve.client import Client, Prompt, Sampling

Address = Annotated[
    str, typer.Option(help="The router's gRPC host:port, or several with commas. Default: as up's.")
]
ApiKey = Annotated[str | None, typer.Option(help="Default: SPLITSERVE_API_KEY.")]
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
    api_key: ApiKey = None,
    ca_certs: CaCerts = None,
) -> None:
    """Stream one answer. How it was served goes to standard error."""
    text = sys.stdin.read() if prompt == "-" else prompt
    sampling: Sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with open_client(load_config({"api_key": api_key}), address, ca_certs) as client:
        stream_answer(client, text if raw else [{"role": "user", "content": text}], sampling)


def chat(
    system: Annotated[str, typer.Option(help="A system prompt.")] = "",
    address: Address = "",
    max_tokens: MaxTokens = None,
    temperature: Temperature = 0.7,
    seed: Seed = None,
    api_key: ApiKey = None,
    ca_certs: CaCerts = None,
) -> None:
    """Hold a conversation. Ctrl-C drops an answer, and Ctrl-D leaves."""
    messages = [{"role": "system", "content": system}] if system else []
    sampling: Sampling = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    with open_client(load_config({"api_key": api_key}), address, ca_certs) as client:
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
    prefill = f"prefill {route.prefill_ms:.0f} ms"
    if not route.transferred_tokens:
        path = f"{route.decode_worker} ({prefill}, no hand-off)"
    elif route.prefill_worker in (None, route.decode_worker):
        path = f"{route.decode_worker} ({prefill}, {route.transferred_tokens:,} tokens from a peer)"
    else:
        path = (
            f"{route.prefill_worker} ({prefill}) -> hand-off of "
            f"{route.transferred_tokens:,} tokens ({route.transfer_ms:.1f} ms) -> "
            f"{route.decode_worker}"
        )
    return (
        f"[{route.shape}] {usage.prompt_tokens:,} tokens in ({usage.cached_tokens:,} cached), "
        f"{usage.completion_tokens:,} out: {path}"
    )


def open_client(config: Config, address: str, ca_certs: Path | None) -> "Client":
    """An empty `address` is taken from the configuration."""
    from splitserve.client import Client

    address = address or join_address(reachable_host(config.host), config.grpc_port)
    return Client(address, api_key=config.api_key, tls=ca_certs or bool(config.ssl_certfile))
