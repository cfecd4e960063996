"""Reads the numbers and dates of a trace, however a spreadsheet has spelt them."""

import contextlib
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal

from splitserve.errors import SplitserveError

_GROUPED = re.compile(r"[1-9]\d{0,2}([,.' \u00a0\u202f\u2019])\d{3}(\1\d{3})*")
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


class TraceError(SplitserveError):
    pass


@dataclass(frozen=True, slots=True)
class Cell:
    line: int
    column: str
    text: str

    def error(self, problem: str) -> TraceError:
        return TraceError(f"line {self.line}: {self.column} is {self.text[:40]!r}, {problem}")


def whole_numbers(column: Sequence[Cell]) -> list[int]:
    """The values are whole, so 4.808 and 4,808 can only be thousands."""
    if all(re.fullmatch(r"\d+[.,]000", cell.text) for cell in column):
        raise column[0].error("which may be thousands or decimals; write plain digits")
    return [_whole_number(cell) for cell in column]


def elapsed_s(column: Sequence[Cell]) -> list[float]:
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
    if not re.fullmatch(r"[0-9]{1,15}", digits):
        raise cell.error("not a whole number from 0 up, in plain digits")
    return int(digits)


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
