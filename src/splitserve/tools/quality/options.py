"""The flags of `splitserve quality`. The CLI imports this at start, so it stays light."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option


def _settings(flag: str, whose: str) -> Any:
    return Option(
        flag, metavar="FILE|KEY=VALUE,...", help=f"Settings of {whose}. Repeat it to add."
    )


def _threshold(description: str, most: float | None = 1) -> Any:
    return Option(min=0, max=most, help=description)


@dataclass(frozen=True, kw_only=True)
class QualityOptions:
    prompts: Annotated[
        Path,
        Argument(metavar="PROMPTS.jsonl", help="An OpenAI request or a JSON string on each line."),
    ]
    baseline: Annotated[list[str] | None, _settings("--baseline", "the side to trust")] = None
    candidate: Annotated[list[str] | None, _settings("--candidate", "the side to judge")] = None
    shared: Annotated[list[str] | None, _settings("--config", "both sides")] = None
    model: Annotated[str | None, Option(help="Of both sides: a hub name or a folder.")] = None
    max_tokens: Annotated[int, Option(min=1, help="Tokens to generate after each prompt.")] = 64
    retrieval_contexts: Annotated[
        int, Option(min=0, help="Contexts of each length, with 5 facts each. 0 skips retrieval.")
    ] = 4
    retrieval_lengths: Annotated[
        list[int] | None,
        Option("--retrieval-length", help="Tokens of a context, beside the prompts'. Repeatable."),
    ] = None
    seed: Annotated[int, Option(help="Of the facts and their contexts.")] = 0
    max_kl: Annotated[float, _threshold("The highest mean KL divergence, in nats.", None)] = 0.02
    min_agreement: Annotated[float, _threshold("The least share of equal top tokens.")] = 0.9
    max_retrieval_drop: Annotated[float, _threshold("The largest share of facts lost.")] = 0.1
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False
