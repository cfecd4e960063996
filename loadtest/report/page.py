"""Draws charts as inline SVG, and puts them on an HTML page that needs no network or script."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files

import jinja2

from splitserve.loadtest.report.display import Table, number

_WIDTH, _HEIGHT = 440, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 408, 18, 226
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
_LOG_ABOVE_RATIO = 50
_LOG_FLOOR = 0.01


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    points: Sequence[tuple[float, float]]
    joined: bool = True


@dataclass(frozen=True, slots=True)
class Chart:
    """A latency axis, which is one in ms, turns logarithmic where its values span decades."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    x_mark: tuple[str, float | None] = ("", None)
    y_mark: tuple[str, float | None] = ("", None)

    @property
    def legend(self) -> list[tuple[str, str]]:
        return [(s.name, _colour(i)) for i, s in enumerate(self.series) if s.points and s.name]

    def svg(self) -> str:
        points = [point for series in self.series for point in series.points]
        x = _Axis([p[0] for p in points], self.x_label, _LEFT, _RIGHT)
        y = _Axis([p[1] for p in points], self.y_label, _BOTTOM, _TOP)
        parts = []
        for tick in x.ticks:
            parts.append(_line("grid", x(tick), _TOP, x(tick), _BOTTOM))
            parts.append(_text(x(tick), _BOTTOM + 16, number(tick), "middle"))
        for tick in y.ticks:
            parts.append(_line("grid", _LEFT, y(tick), _RIGHT, y(tick)))
            parts.append(_text(_LEFT - 6, y(tick) + 4, number(tick), "end"))
        parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, x.label, "middle"))
        y_label = _text(-(_TOP + _BOTTOM) / 2, 12, y.label, "middle")
        parts.append(f'<g transform="rotate(-90)">{y_label}</g>')
        for index, series in enumerate(self.series):
            parts.append(_draw(series, _colour(index), x, y))
        if (at := self.x_mark[1]) and x.ticks[0] < at <= x.ticks[-1]:
            parts.append(_line("mark", x(at), _TOP, x(at), _BOTTOM))
            parts.append(_text(x(at), _TOP - 5, self.x_mark[0], "middle"))
        if (at := self.y_mark[1]) and y.ticks[0] < at <= y.ticks[-1]:
            parts.append(_line("mark", _LEFT, y(at), _RIGHT, y(at)))
            parts.append(_text(_RIGHT + 4, y(at) + 4, self.y_mark[0], "start"))
        frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(self.title)}"'
        return f"<svg {frame}>{''.join(parts)}</svg>"


def page(
    title: str,
    started: str,
    findings: Sequence[str],
    setting: Sequence[Table],
    tables: Sequence[Table],
    plots: Mapping[str, Sequence[Chart]],
) -> str:
    source = files("splitserve.loadtest.report").joinpath("page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(source).render(
        title=title, started=started, findings=findings, setting=setting, tables=tables, plots=plots
    )


class _Axis:
    def __init__(self, values: Sequence[float], label: str, start: float, end: float) -> None:
        low, high = max(min(values), _LOG_FLOOR), max(values) or 1
        self._log = label.endswith("ms") and high / low > _LOG_ABOVE_RATIO
        self._start, self._end = start, end
        self.label = f"{label} (log scale)" if self._log else label
        if self._log:
            powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            self.ticks = [10.0**power for power in powers]
        else:
            unit = 10.0 ** math.floor(math.log10(high / 5))
            step = next(unit * m for m in (1, 2, 5, 10, 20) if unit * m * 5 >= high)
            self.ticks = [i * step for i in range(math.ceil(high / step) + 1)]

    def __call__(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        part = math.log(max(value, low) / low, high / low) if self._log else value / high
        return round(self._start + part * (self._end - self._start), 1)


def _draw(series: Series, colour: str, x: _Axis, y: _Axis) -> str:
    places = [(x(across), y(up)) for across, up in series.points]
    parts = []
    if series.joined:
        path = " ".join(f"{across},{up}" for across, up in places)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}"/>')
    if not series.joined or len(places) <= 40:
        radius = 2.8 if len(places) <= 200 else 1.6
        parts += [f'<circle cx="{across}" cy="{up}" r="{radius}"/>' for across, up in places]
    return f'<g fill="{colour}">{"".join(parts)}</g>'


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _line(kind: str, x1: float, y1: float, x2: float, y2: float) -> str:
    return f'<line class="{kind}" x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}"/>'


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
