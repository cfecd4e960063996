"""Prints tables and findings."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table as RichTable

from splitserve.loadtest.report.tables import Table


def show(tables: Sequence[Table], findings: Sequence[str] = ()) -> None:
    # Wide, because a figure that is cut short to fit the terminal would be misread.
    console = Console(width=200, markup=False, highlight=False, emoji=False)
    for table in tables:
        grid = RichTable(box=None, pad_edge=False, show_header=bool(table.header))
        for place, name in enumerate(table.header):
            grid.add_column(name, justify="right" if place else "left")
        for row in table.rows:
            grid.add_row(*row)
        console.print(table.title, style="bold underline")
        console.print(grid, "")
    for finding in findings:
        console.print(finding, soft_wrap=True)
