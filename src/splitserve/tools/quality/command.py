"""`splitserve quality`, from a file of prompts and two sides' settings to the printed verdict."""

import asyncio
import contextlib
import dataclasses
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import orjson

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.report.display import Table, show
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.audit.divergence import unpack
from splitserve.tools.audit.prompt_file import Numbered, read_prompts, tokenize_all
from splitserve.tools.quality.gate import (
    Comparison,
    Divergence,
    Retrieval,
    Thresholds,
    Verdict,
    count_facts,
    divergence,
    judge,
    length_bands,
)
from splitserve.tools.quality.options import QualityOptions
from splitserve.tools.quality.process import measure_apart, progress
from splitserve.tools.quality.retrieval import DEPTHS, Haystack, RetrievalTrial
from splitserve.tools.quality.sides import (
    Side,
    describe,
    fetch_weights,
    read_settings,
    side_warnings,
    tokenizers,
)
from splitserve.tools.quality.work import SideResult, Work

_LOGIT_BYTES = 4
FORMAT, VERSION = "splitserve-quality", 1


def run_command(options: QualityOptions) -> Verdict:
    thresholds = Thresholds(
        max_kl=options.max_kl,
        min_agreement=options.min_agreement,
        max_retrieval_drop=options.max_retrieval_drop,
    )
    comparison = compare(options)
    if options.as_json:
        print(as_json(comparison, thresholds))
    else:
        _show_tables(comparison, thresholds)
    verdict, _ = judge(comparison, thresholds)
    return verdict


def compare(options: QualityOptions) -> Comparison:
    if options.retrieval_lengths and not options.retrieval_contexts:
        raise SplitserveError("--retrieval-length has no use when --retrieval-contexts is 0")
    numbered = read_prompts(options.prompts)
    sides = _read_sides(options)
    baseline, candidate = sides
    tokenizer, candidates_tokenizer = tokenizers(baseline, candidate)
    prompts = _tokenize(numbered, tokenizer, baseline)
    lines = [line for line, _ in numbered]
    tightest = min(sides, key=lambda side: side.max_model_len)
    _check_lengths(prompts, lines, tightest)
    bands = length_bands(prompts)
    trials: list[RetrievalTrial] = []
    if options.retrieval_contexts:
        haystack = Haystack((prompt for _, prompt in numbered), tokenizer)
        natural = (max(len(prompts[n]) for n in band) for band in bands)
        asked = options.retrieval_lengths or ()
        for length in haystack.lengths(natural, asked, tightest.max_model_len):
            trials += haystack.trials(length, options.retrieval_contexts, options.seed)

    warnings = [_warn(text) for text in side_warnings(baseline, candidate)]
    if not _tokenizes_to(prompts, numbered, candidates_tokenizer, candidate):
        cause = "the candidate's chat template or tokenizer writes these prompts differently"
        warnings.append(_warn(f"{cause}; that is not measured, as both get the baseline's ids"))
    max_tokens = [min(options.max_tokens, tightest.max_model_len - len(p)) for p in prompts]
    with _scratch(sum(max_tokens) * baseline.vocab_size * _LOGIT_BYTES) as folder:
        for side in sides:  # the candidate's now, or its error would wait for the baseline's run
            with _naming_side(side.name):
                fetch_weights(side)
        work = Work(
            prompts=prompts,
            max_tokens=max_tokens,
            stop_token_ids=frozenset(tokenizer.eos_ids),
            questions=[trial.prompt for trial in trials],
            logits_file=folder / "logits",
        )
        first = _measure(baseline, work)
        second = _measure(candidate, dataclasses.replace(work, forced=first.top_tokens))

    answers = ([tokenizer.decode(ids) for ids in side.answers] for side in (first, second))
    retrieval = count_facts(trials, *answers)
    if blind := [f"{row.context_tokens:,}" for row in retrieval if not sum(row.baseline)]:
        text = f"the baseline found no fact at {' or '.join(blind)} tokens: no drop can show there"
        warnings.append(_warn(text))
    return Comparison(
        settings={side.name: side.settings for side in sides},
        broken_tokens={baseline.name: first.broken_tokens, candidate.name: second.broken_tokens},
        overall=divergence(range(len(prompts)), prompts, lines, first, second),
        by_length=[divergence(band, prompts, lines, first, second) for band in bands],
        retrieval=retrieval,
        warnings=warnings,
    )


def _read_sides(options: QualityOptions) -> list[Side]:
    """Both sides' settings come first, so that a typing error does not wait for a download."""
    shared = [*(options.shared or ())]
    if options.model is not None:
        shared.append(f"model={options.model}")
    configs, sides = {}, []
    for name, written in (("baseline", options.baseline), ("candidate", options.candidate)):
        with _naming_side(name):
            configs[name] = read_settings([*shared, *(written or ())])
    for name, config in configs.items():
        with _naming_side(name):
            sides.append(describe(name, config))
    return sides


def _tokenize(numbered: list[Numbered], tokenizer: Tokenizer, side: Side) -> list[list[int]]:
    return list(map(unpack, asyncio.run(tokenize_all(numbered, tokenizer, side.vocab_size))))


def _tokenizes_to(
    prompts: list[list[int]], numbered: list[Numbered], tokenizer: Tokenizer, side: Side
) -> bool:
    try:
        return _tokenize(numbered, tokenizer, side) == prompts
    except SplitserveError:
        return False


def _check_lengths(prompts: list[list[int]], lines: list[int], side: Side) -> None:
    for prompt, line in zip(prompts, lines, strict=True):
        if len(prompt) >= side.max_model_len:
            raise SplitserveError(
                f"line {line}: the prompt has {len(prompt):,} tokens, and the {side.name} holds "
                f"{side.max_model_len:,} with the output; shorten it or leave it out"
            )


@contextlib.contextmanager
def _scratch(needed_bytes: int) -> Iterator[Path]:
    parent = tempfile.gettempdir()
    if needed_bytes > (free_bytes := shutil.disk_usage(parent).free):
        raise SplitserveError(
            f"the baseline's logits may take {needed_bytes / 2**30:,.1f} GiB, and {parent} has "
            f"{free_bytes / 2**30:,.1f} free; use fewer prompts, lower --max-tokens or set TMPDIR"
        )
    with tempfile.TemporaryDirectory(prefix="splitserve-quality-") as folder:
        yield Path(folder)


def _measure(side: Side, work: Work) -> SideResult:
    with _naming_side(side.name), progress(side.name) as report:
        return measure_apart(side, work, report)


@contextlib.contextmanager
def _naming_side(side: str) -> Iterator[None]:
    try:
        yield
    except SplitserveError as error:
        raise SplitserveError(f"{side}: {error}") from None


def _warn(text: str) -> str:
    print(f"warning: {text}", file=sys.stderr)
    return text


def as_json(comparison: Comparison, thresholds: Thresholds) -> str:
    """A NaN is written as null."""
    verdict, reasons = judge(comparison, thresholds)
    head = {"format": FORMAT, "version": VERSION, "verdict": verdict, "reasons": reasons}
    content = {**head, "thresholds": thresholds, **vars(comparison), "depths": DEPTHS}
    return orjson.dumps(content, option=orjson.OPT_INDENT_2).decode()


def _show_tables(comparison: Comparison, thresholds: Thresholds) -> None:
    sides = [
        [side, ", ".join(f"{key}={value}" for key, value in settings.items())]
        for side, settings in comparison.settings.items()
    ]
    header = ["prompt tokens", "prompts", "tokens", "mean KL", "P99 KL", "max KL", "at line"]
    rows = [[row.lengths, *_divergence_cells(row)] for row in comparison.by_length]
    rows.append(["all", *_divergence_cells(comparison.overall)])
    tables = [Table("Sides", [], sides), Table("Generated tokens", [*header, "agreement"], rows)]
    notes = []
    if comparison.retrieval:
        header = ["context tokens", "baseline", "candidate", "drop"]
        tables.append(
            Table("Facts found", header, list(map(_retrieval_cells, comparison.retrieval)))
        )
        trials = comparison.retrieval[0].trials
        notes.append(f"A length has only {trials:,} trials, so one fact is {100 / trials:.2g}%.")
    verdict, reasons = judge(comparison, thresholds)
    passed = f"mean KL <= {thresholds.max_kl:g}, agreement >= {thresholds.min_agreement:g}, "
    if comparison.retrieval:
        passed += f"retrieval drop <= {thresholds.max_retrieval_drop:g}"
    else:
        passed += "retrieval not measured"
    show(tables, [*notes, *(f"{verdict.upper()}: {reason}" for reason in reasons or [passed])])


def _divergence_cells(row: Divergence) -> list[str]:
    kls = (f"{kl:.3g}" for kl in (row.mean_kl, row.p99_kl, row.max_kl))
    counts = f"{row.prompts:,}", f"{row.tokens:,}"
    return [*counts, *kls, str(row.worst_line), f"{row.agreement:.1%}"]


def _retrieval_cells(row: Retrieval) -> list[str]:
    found = (f"{sum(side):,} of {row.trials:,}" for side in (row.baseline, row.candidate))
    return [f"{row.context_tokens:,}", *found, f"{row.drop:.0%}"]
