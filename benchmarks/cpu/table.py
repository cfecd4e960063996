"""Prints results as the Markdown that the docs hold."""

from collections.abc import Iterable, Sequence


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n### {title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def at_least(name: str, value: float, target: float, unit: str, digits: int = 2) -> list[str]:
    return _row(name, value, f"at least {target:,g}{unit}", unit, digits, value >= target)


def at_most(name: str, value: float, target: float, unit: str, digits: int = 2) -> list[str]:
    return _row(name, value, f"at most {target:,g}{unit}", unit, digits, value <= target)


def print_targets(title: str, rows: Iterable[Sequence[str]]) -> None:
    print_table(title, ["figure", "measured", "target", ""], rows)


def _row(name: str, value: float, target: str, unit: str, digits: int, met: bool) -> list[str]:
    return [name, f"{value:,.{digits}f}{unit}", target, "met" if met else "**missed**"]
