"""Shows tables and findings in the terminal, for every tool that reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table as RichTable

_WIDE = 200


@dataclass(frozen=True, slots=True)
class Table:
    title: str
    header: Sequence[str]  # empty for a table of names and descriptions
    rows: Sequence[Sequence[str]]


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 4):.3g}"


def share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def show(tables: Sequence[Table], findings: Sequence[str] = ()) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    text_width = console.width if console.is_terminal else _WIDE
    for table in tables:
        # Text may wrap, but a figure that is cut short to fit would be misread.
        console.width = _WIDE if table.header else text_width
        grid = RichTable(box=None, pad_edge=False, show_header=bool(table.header))
        for place, name in enumerate(table.header):
            grid.add_column(name, justify="right" if place else "left")
        for row in table.rows:
            grid.add_row(*row)
        console.print(table.title, style="bold underline")
        console.print(grid, "")
    for finding in findings:
        console.print(finding, soft_wrap=True)
