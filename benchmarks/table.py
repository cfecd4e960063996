"""Prints results as the Markdown that the docs hold."""

from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def figure(name: str, value: float, unit: str, digits: int = 2) -> list[str]:
    """A row for `print_figures`. Its name says what the value was compared with."""
    return [name, f"{value:,.{digits}f}{unit}"]


def print_figures(title: str, rows: Iterable[Sequence[str]]) -> None:
    print_table(title, ["figure", "measured"], rows)
