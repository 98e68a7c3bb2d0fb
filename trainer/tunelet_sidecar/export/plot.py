"""The model card's curves of the loss and of the rewards, drawn as SVG without a plotting library."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from tunelet_api.stored import StepMetrics

_WIDTH = 640
_HEIGHT = 300
# The edges of the plot area, in pixels.
_LEFT = 56
_TOP = 32
_RIGHT = 620
_BOTTOM = 260
_INTERVALS = 4
_TICK_MULTIPLES = (1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 15)
_MAX_POINTS = 400
_COLOURS = ("#2563eb", "#ea580c")
# Each panel's metric in training, and on the validation data.
_PANELS = (("loss", "evalLoss"), ("rewardAccuracy", "evalRewardAccuracy"), ("rewardMargin", "evalRewardMargin"))

Points = list[tuple[float, float]]
"""Pairs of step and value."""


@dataclass(frozen=True)
class _Axes:
    max_step: int
    low: float
    high: float

    def pixel(self, step: float, value: float) -> tuple[float, float]:
        x = _LEFT + (_RIGHT - _LEFT) * step / self.max_step
        y = _BOTTOM - (_BOTTOM - _TOP) * (value - self.low) / (self.high - self.low)
        return round(x, 1), round(y, 1)


def _downsample(points: Points) -> Points:
    """Averages neighbouring points, so that at most `_MAX_POINTS` are left."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _axis_limit(value: float) -> float:
    """Rounds `value` up so that the axis has round numbers at its ticks."""
    unit = 10 ** math.floor(math.log10(value / _INTERVALS))
    multiple = next(multiple for multiple in _TICK_MULTIPLES if _INTERVALS * unit * multiple >= value)
    return float(_INTERVALS * (unit * multiple))


def _grid(axes: _Axes) -> list[str]:
    elements = []
    for tick in range(_INTERVALS + 1):
        step = round(axes.max_step * tick / _INTERVALS)
        value = axes.low + (axes.high - axes.low) * tick / _INTERVALS
        x, y = axes.pixel(step, value)
        elements.append(f'<path d="M{_LEFT} {y}H{_RIGHT}" stroke="#e5e7eb"/>')
        elements.append(f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{value:.3g}</text>')
        elements.append(f'<text x="{x}" y="{_BOTTOM + 16}" text-anchor="middle">{step}</text>')
    elements.append(f'<text x="{(_LEFT + _RIGHT) // 2}" y="{_HEIGHT - 8}" text-anchor="middle">step</text>')
    return elements


def _curve(axes: _Axes, points: Points, colour: str) -> str:
    # The first point is repeated, so that a curve of one point shows as a dot.
    pixels = [axes.pixel(step, value) for step, value in (points[0], *points)]
    coordinates = " ".join(f"{x},{y}" for x, y in pixels)
    style = f'fill="none" stroke="{colour}" stroke-width="2" stroke-linecap="round" stroke-linejoin="round"'
    return f'<polyline points="{coordinates}" {style}/>'


def _axes(max_step: int, values: Sequence[float]) -> _Axes:
    """Returns axes that hold the values, with a tick at 0."""
    lowest = min(0, *values)
    highest = max(0, *values)
    if not lowest:
        return _Axes(max_step, 0, _axis_limit(highest or 1))
    interval = _axis_limit((highest - lowest) * _INTERVALS / (_INTERVALS - 1)) / _INTERVALS
    low = math.floor(lowest / interval) * interval
    return _Axes(max_step, low, low + _INTERVALS * interval)


def _panel(curves: dict[str, Points], max_step: int) -> list[str]:
    axes = _axes(max_step, [value for points in curves.values() for _, value in points])
    elements = _grid(axes)
    for index, (name, points) in enumerate(curves.items()):
        elements.append(_curve(axes, points, _COLOURS[index]))
        elements.append(f'<text x="{_LEFT + 110 * index}" y="18" fill="{_COLOURS[index]}">{name}</text>')
    return elements


def loss_plot(history: Sequence[StepMetrics]) -> str:
    """Returns an SVG of the loss by step and, below it, of any rewards. Each has its validation curve beside it."""
    lines = [line.plain() for line in history]
    elements = ['<rect width="100%" height="100%" fill="white"/>']
    height = 0
    for names in _PANELS:
        curves = {name: _downsample([(line["step"], line[name]) for line in lines if name in line]) for name in names}
        curves = {name: points for name, points in curves.items() if points}
        if curves:
            panel = _panel(curves, history[-1].step)
            elements += [f'<g transform="translate(0 {height})">', *panel, "</g>"] if height else panel
            height += _HEIGHT
    attributes = f'width="{_WIDTH}" height="{height}" font-family="sans-serif" font-size="12"'
    return "\n".join((f'<svg xmlns="http://www.w3.org/2000/svg" {attributes}>', *elements, "</svg>\n"))
