"""Reads the numbers and dates of a trace, however a spreadsheet has spelt them."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from splitserve.loadtest.load.trace import TraceError

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*")
_DIGITS = re.compile(r"[0-9]{1,15}")
_PLAIN_DECIMAL = re.compile(r"[0-9]{1,16}(\.[0-9]+)?")
_DECIMAL_COMMA = re.compile(r"[^,]*,[0-9]+([eE][+-]?[0-9]+)?")
_THOUSAND_BY_DOT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_THOUSANDS_OR_DECIMALS = "which may be thousands or decimals; write plain digits"
_WHOLE = re.compile(r"\+?(?P<digits>.*?)([.,]0{1,2}|[.,]0{4,})?")
_CLOCK = re.compile(
    r"(?P<date>.*?)[\sT_,]+(?P<hour>\d\d?):(?P<minute>[0-5]\d):(?P<second>[0-5]\d([.,]\d+)?)"
    r"\s*(?P<half>[AP]M)?\s*(Z|UTC|GMT)?\s*((?P<sign>[+-])(?P<zone>\d\d):?(?P<zone_minute>\d\d)?)?",
    re.IGNORECASE,
)
_PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y")
_DAY_FIRST = (*_PLAIN_DATES, "%d %m %Y", "%d %m %y")
_MONTH_FIRST = (*_PLAIN_DATES, "%m %d %Y", "%m %d %y")
_DATE_ADVICE = "write it as 2023-11-16 18:17:03.98"


@dataclass(frozen=True, slots=True)
class Cell:
    place: str
    column: str
    text: str

    def error(self, problem: str) -> TraceError:
        return TraceError(f"{self.place}: {self.column} is {self.text[:40]!r}, {problem}")


@dataclass(frozen=True, slots=True)
class Column:
    """A published trace has millions of rows, so a Cell is made only when it is asked for."""

    name: str
    texts: list[str]
    numbers: list[int]  # of the lines, or of an array's items
    noun: str = "line"

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, row: int) -> Cell:
        return Cell(f"{self.noun} {self.numbers[row]}", self.name, self.texts[row])

    def __iter__(self) -> Iterator[Cell]:
        return map(self.__getitem__, range(len(self)))

    def only(self, rows: Sequence[int]) -> "Column":
        texts, numbers = [self.texts[row] for row in rows], [self.numbers[row] for row in rows]
        return Column(self.name, texts, numbers, self.noun)


def whole_numbers(column: Column) -> list[int]:
    """The values are whole, so 4.808 and 4,808 can only be thousands."""
    if all(map(_DIGITS.fullmatch, column.texts)):
        return list(map(int, column.texts))
    if all(re.fullmatch(r"\d+[.,]000", text) for text in column.texts):
        raise column[0].error(_THOUSANDS_OR_DECIMALS)
    return [_whole_number(cell) for cell in column]


def mostly_whole_numbers(column: Column) -> Sequence[float]:
    """Times that are whole as published, though a tool that rescales them leaves fractions."""
    for row, text in enumerate(column.texts):
        if _THOUSAND_BY_DOT.fullmatch(text):
            raise column[row].error(_THOUSANDS_OR_DECIMALS)
    if all(map(_PLAIN_DECIMAL.fullmatch, column.texts)):
        return list(map(float, column.texts))
    return whole_numbers(column)


def decimals(column: Column) -> list[float]:
    """The values have fractions, after a dot or a comma. 1,234 needs another cell to tell which."""
    grouped = [row for row, text in enumerate(column.texts) if _GROUPED.fullmatch(text)]
    small = sum(text.isdigit() and len(text) <= 3 for text in column.texts)
    is_plain = not small and all(map(_THOUSAND_BY_DOT.fullmatch, column.texts))
    if grouped and len(grouped) + small == len(column) and not is_plain:
        raise column[grouped[0]].error(_THOUSANDS_OR_DECIMALS)
    is_comma = any(_DECIMAL_COMMA.fullmatch(t) and not _GROUPED.fullmatch(t) for t in column.texts)
    return [_decimal(cell, "," if is_comma else ".") for cell in column]


def elapsed_s(column: Column) -> list[float]:
    """Seconds since the earliest date. Day and month may be in either order where that is moot."""
    clocks = [_clock(cell) for cell in column]
    readings, failures = [], []
    for formats in (_DAY_FIRST, _MONTH_FIRST):
        days = [_day(date, formats) for date, _ in clocks]
        if None in days:
            failures.append(days.index(None))
            continue
        known = [day for day in days if day is not None]
        readings.append([day - known[0] for day in known])
    if not readings:
        raise column[max(failures)].error(f"whose date cannot be read; {_DATE_ADVICE}")
    for cell, one, other in zip(column, readings[0], readings[-1], strict=True):
        if one != other:
            raise cell.error(f"which may have the day or the month first; {_DATE_ADVICE}")
    times_s = [day * 86400 + clock_s for day, (_, clock_s) in zip(readings[0], clocks, strict=True)]
    first_s = min(times_s)
    return [round(time_s - first_s, 6) for time_s in times_s]


def _whole_number(cell: Cell) -> int:
    if re.fullmatch(r"[0-9]([.,][0-9]{1,15})?[eE]\+?0?[0-9]", cell.text):
        value = Decimal(cell.text.replace(",", "."))
        if value == int(value):
            return int(value)
    match = _WHOLE.fullmatch(cell.text)
    digits = match["digits"] if match else ""
    if grouped := _GROUPED.fullmatch(digits):
        digits = digits.replace(grouped[1], "")
    if not _DIGITS.fullmatch(digits):
        raise cell.error("not a whole number from 0 up, in plain digits")
    return int(digits)


def _decimal(cell: Cell, mark: str) -> float:
    whole, _, fraction = cell.text.removeprefix("+").partition(mark)
    if grouped := _GROUPED.fullmatch(whole):
        whole = whole.replace(grouped[1], "")
    text = f"{whole}.{fraction}" if fraction else whole
    if not re.fullmatch(r"(?=\.?[0-9])[0-9]{0,16}(\.[0-9]+)?([eE][+-]?[0-9]{1,2})?", text):
        raise cell.error("not a number from 0 up")
    return float(text)


def _clock(cell: Cell) -> tuple[str, float]:
    """The date's text, and seconds into that day in UTC."""
    match = _CLOCK.fullmatch(cell.text)
    if not match or int(match["hour"]) > (12 if match["half"] else 23):
        # A spreadsheet saves what it shows: 17:03.9 and 18:17 have lost the arrival times.
        raise cell.error(f"not a date with hours, minutes and seconds; {_DATE_ADVICE}")
    hour = int(match["hour"])
    if match["half"]:
        hour = hour % 12 + 12 * (match["half"].upper() == "PM")
    minutes = hour * 60 + int(match["minute"])
    if match["sign"]:
        zone_minutes = int(match["zone"]) * 60 + int(match["zone_minute"] or 0)
        minutes -= zone_minutes if match["sign"] == "+" else -zone_minutes
    return match["date"], minutes * 60 + float(match["second"].replace(",", "."))


@functools.lru_cache(maxsize=1024)
def _day(text: str, formats: tuple[str, ...]) -> int | None:
    words = " ".join(re.findall(r"\w+", text))
    for form in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(words, form).toordinal()
    return None
