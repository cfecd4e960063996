"""Prints tables and findings."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table as RichTable

from splitserve.loadtest.report.tables import Table

_WIDE = 200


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
