"""Runs an audit, and writes it as plain text in which no prompt can act on the terminal."""

import asyncio
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median_low

from splitserve.config import Config
from splitserve.core.errors import InvalidRequestError
from splitserve.core.model_files import read_json
from splitserve.core.requests.chat import Chat
from splitserve.models.checkpoint import fetch_description
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.audit.divergence import Place, TokenRange, Tokens, pack, shared_start, unpack
from splitserve.tools.audit.estimate import Audit, Fault, audit_prompts
from splitserve.tools.audit.prompt_file import printable, read_prompts, tokenize_all

Decode = Callable[[int, int, int], str]  # a prompt, and a range of its tokens
_FAULTS, _ENDINGS, _EXAMPLES, _SAMPLES, _CHARS = 10, 3, 3, 20, 64
_MONTH = r"(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*"
_DATE = rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{2,4}}|{_MONTH} \d\d?(, \d{{4}})?|\d\d? {_MONTH} \d{{4}}"
_KINDS = re.compile(
    r"\b(?:(?P<UUID>[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12})"
    rf"|(?P<timestamp>(({_DATE})[T, ]+)?\d\d?:\d\d[\d:.+Z-]*|1\d{{9}}(\d{{3}}|\.\d+)?)"
    rf"|(?P<date>{_DATE})|(?P<number>\d+([.,]\d+)*)|(?P<id>(?=[\w-]*\d)[\w-]{{5,}}))\b",
    re.ASCII,
)


def audit_file(path: Path, config: Config) -> str:
    numbered = read_prompts(path)  # first, so that a bad file does not wait for a download
    folder = fetch_description(config.model, config.revision)
    tokenizer = Tokenizer(folder, config)
    stated = read_json(folder / "config.json").get("vocab_size")
    vocab_size = stated or tokenizer.backend.get_vocab_size()
    prompts = asyncio.run(tokenize_all(numbered, tokenizer, vocab_size))
    audit = audit_prompts(prompts, config.block_size, _reply_marker(tokenizer))

    def decode(prompt: int, start: int, end: int) -> str:
        return tokenizer.decode(unpack(prompts[prompt][start:end]))

    lines = [line for line, _ in numbered]
    return "\n".join(_report_lines(audit, prompts, lines, decode, config.block_size))


def _reply_marker(tokenizer: Tokenizer) -> Tokens:
    """What follows a user's message when an answer comes next, or nothing without a template."""
    endings = []
    for question in "ab":
        chat = Chat.model_validate({"messages": [{"role": "user", "content": question}]})
        try:
            text, _ = tokenizer.template.render(chat)
        except InvalidRequestError:
            return ""
        endings.append(pack(tokenizer.encode(text, add_special_tokens=False))[::-1])
    return shared_start(*endings)[::-1]


def _report_lines(
    audit: Audit, prompts: Sequence[Tokens], lines: Sequence[int], decode: Decode, block_size: int
) -> Iterator[str]:
    total = sum(map(len, prompts))
    yield f"{_prompts(len(prompts))}, {total:,} tokens, blocks of {block_size}"
    yield f"Hit rate now: {audit.hit_tokens / total:.1%} (an unbounded cache, in file order)"
    for number, fault in enumerate(audit.faults[:_FAULTS], 1):
        yield from _fault_lines(number, fault, lines, decode)
    if more := audit.faults[_FAULTS:]:
        lost_tokens = sum(fault.lost_tokens for fault in more)
        yield f"\nSmaller fields: {len(more):,}, costing {lost_tokens:,} tokens"
    if audit.faults:
        rate = audit.moved_hit_tokens / total
        yield f"\nEstimated hit rate with the varying text moved to the end: {rate:.1%}"
    else:
        yield "\nFound no varying text that keeps shared text out of the cache."
    yield "\nWhere sharing ends (no fault: the rest is a question, a new turn or nothing):"
    shown = [place for place in audit.endings[:_ENDINGS] if len(place) > 1]
    for place in shown:
        before = _before(place[0], decode)
        after = f', after "{printable(before[-_CHARS:])}"' if before else ""
        yield f"  {_prompts(len(place))} at {_position(place)}{after}"
    if others := [span for place in audit.endings[len(shown) :] for span in place]:
        yield f"  {_prompts(len(others))}{' more' if shown else ''} at {_position(others)}"


def _fault_lines(number: int, fault: Fault, lines: Sequence[int], decode: Decode) -> Iterator[str]:
    distinct: dict[str, TokenRange] = {}
    for span in sorted(fault.spans):
        distinct.setdefault(decode(*span), span)
        if len(distinct) == _SAMPLES:
            break
    samples = [(span, *_in_words(span, decode)) for span in distinct.values()]
    votes = Counter(kind for *_, kinds in samples for kind in kinds)
    kind = ", ".join(kind for kind, count in votes.items() if 2 * count > len(samples)) or "text"
    yield f"\n{number}. Varying {kind} at {_position(fault.spans)} of {_prompts(len(fault.spans))}"
    yield f"   costs   {fault.lost_tokens:,} tokens in {_prompts(fault.lost_prompts)}"
    yield f'   after   "{printable(samples[0][1][-_CHARS:])}"'
    for span, _, value, _ in samples[:_EXAMPLES]:
        cut = "..." if len(value) > 2 * _CHARS else ""
        yield f'   line {lines[span.prompt]:<2} "{printable(value[: 2 * _CHARS])}"{cut}'


def _in_words(span: TokenRange, decode: Decode) -> tuple[str, str, list[str]]:
    """The text before, the value and its kinds. A value's ends, such as a year, may not vary."""
    before, value = _before(span, decode), decode(*span)
    text = before + value + decode(span.prompt, span.end, span.end + _CHARS)
    start, end = len(before), len(before + value)
    known = [m for m in _KINDS.finditer(text) if m.start() < end and m.end() > start]
    words = [m for m in re.finditer(r"\w+", text, re.ASCII) if m.start() < end and m.end() > start]
    start = min([start, *(match.start() for match in known + words)])
    end = max([end, *(match.end() for match in known + words)])
    kinds = dict.fromkeys(str(match.lastgroup) for match in known)
    is_prose = len(words) > 8 * len(known)  # a number in a sentence does not name it
    return text[:start], text[start:end], [] if is_prose and len(words) > 12 else list(kinds)


def _before(span: TokenRange, decode: Decode) -> str:
    return decode(span.prompt, max(0, span.start - 2 * _CHARS), span.start)


def _position(place: Place) -> str:
    starts = sorted(span.start for span in place)
    if starts[0] == starts[-1]:
        return f"token {starts[0]:,}"
    return f"tokens {starts[0]:,} to {starts[-1]:,} (median {median_low(starts):,})"


def _prompts(count: int) -> str:
    return "1 prompt" if count == 1 else f"{count:,} prompts"
