"""The command that measures what one configuration loses against another."""

import sys
import traceback
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from splitserve.cli.lifetime import stoppable
from splitserve.core.errors import SplitserveError

_NOT_MEASURED, _INTERRUPTED = 2, 130
_STATUSES = {"pass": 0, "fail": 1, "inconclusive": _NOT_MEASURED}


def _settings(flag: str, whose: str) -> Any:
    return Option(
        flag, metavar="FILE|KEY=VALUE,...", help=f"Settings of {whose}. Repeat it to add."
    )


def _threshold(description: str, most: float | None = 1) -> Any:
    return Option(min=0, max=most, help=description)


def quality(
    prompts: Annotated[
        Path,
        Argument(metavar="PROMPTS.jsonl", help="An OpenAI request or a JSON string on each line."),
    ],
    baseline: Annotated[list[str] | None, _settings("--baseline", "the side to trust")] = None,
    candidate: Annotated[list[str] | None, _settings("--candidate", "the side to judge")] = None,
    shared: Annotated[list[str] | None, _settings("--config", "both sides")] = None,
    model: Annotated[str | None, Option(help="Of both sides: a hub name or a folder.")] = None,
    max_tokens: Annotated[int, Option(min=1, help="Tokens to generate after each prompt.")] = 64,
    retrieval_contexts: Annotated[
        int, Option(min=0, help="Contexts of each length, with 5 facts each. 0 skips retrieval.")
    ] = 4,
    retrieval_lengths: Annotated[
        list[int] | None,
        Option("--retrieval-length", help="Tokens of a context, beside the prompts'. Repeatable."),
    ] = None,
    seed: Annotated[int, Option(help="Of the facts and their contexts.")] = 0,
    max_kl: Annotated[float, _threshold("The highest mean KL divergence, in nats.", None)] = 0.02,
    min_agreement: Annotated[float, _threshold("The least share of equal top tokens.")] = 0.9,
    max_retrieval_drop: Annotated[float, _threshold("The largest share of facts lost.")] = 0.1,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Measure what a configuration loses. Exits with 1 if too much, and 2 if it cannot tell."""
    both = [*(shared or ()), *([] if model is None else [f"model={model}"])]
    status = _INTERRUPTED
    with stoppable():
        try:
            from splitserve.tools.quality import command, gate, report

            options = command.QualityOptions(
                prompts=prompts,
                baseline=[*both, *(baseline or ())],
                candidate=[*both, *(candidate or ())],
                max_tokens=max_tokens,
                retrieval_contexts=retrieval_contexts,
                retrieval_lengths=retrieval_lengths or (),
                seed=seed,
            )
            thresholds = gate.Thresholds(
                max_kl=max_kl, min_agreement=min_agreement, max_retrieval_drop=max_retrieval_drop
            )
            comparison = command.compare(options)
            if as_json:
                print(report.as_json(comparison, thresholds))
            else:
                report.show_tables(comparison, thresholds)
            status = _STATUSES[gate.judge(comparison, thresholds)[0]]
        except SplitserveError as error:
            print(f"error: {error}", file=sys.stderr)
            status = _NOT_MEASURED
        except Exception:  # Python's own status for it would be that of a failed gate
            traceback.print_exc()
            status = _NOT_MEASURED
    raise Exit(status)
