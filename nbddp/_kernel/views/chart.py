"""Draws curves as self-contained HTML, in the kernel. The size is bounded whatever the length of a series.

Labels are HTML and only the lines are SVG. Where a sanitiser removes the SVG, a sparkline in text takes its place.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nbddp._kernel.views.downsampling import MOST_BUCKETS, Floats, Outline
from nbddp._kernel.views.formatting import counted, escaped, number

_X, _Y = 999, 299
#: Mid-tones that read on white and on black. The dashes tell the curves apart without them.
_COLOURS = ("#2b87e3", "#e07b14", "#23a066", "#b565d8")
_DASHES = ("none", "6 4", "1 4", "9 4 1 4", "12 6")
_ALARM = "#e5484d"
_BLOCKS = "▁▂▃▄▅▆▇█"
_SMALL = "font-size:11px;line-height:14px;opacity:.7"


def chart(series: Mapping[str, Sequence[float]]) -> str:
    """Several labelled curves on shared axes."""
    return outlines_chart({name: Outline(values) for name, values in series.items()}, range(len(series)))


def outlines_chart(outlines: Mapping[str, Outline], pens: Sequence[int]) -> str:
    """Each curve is drawn with its own of `pens`, so that it looks the same as others come and go."""
    legend = " ".join(
        '<span style="display:inline-block;margin-right:16px"><svg width="26" height="8" aria-hidden="true">'
        f'<path d="M1 4H25" {_pen(pen)}/></svg> {_caption(name, outline)}</span>'
        for pen, (name, outline) in zip(pens, outlines.items(), strict=True)
    )
    plot = _plot(list(outlines.values()), 150, pens=pens)
    return f'<div style="max-width:560px;margin:6px 0;font-size:12px"><div>{legend}</div>{plot}</div>'


def card(name: str, outline: Outline, steps: Sequence[float] = ()) -> str:
    """One metric: its name, its latest value and its curve, over the `steps` that it was logged with."""
    return (
        f'<div style="flex:1 1 220px;min-width:0;max-width:460px;overflow-wrap:anywhere">'
        f"<div>{_caption(name, outline)}</div>{_plot([outline], 84, steps) if outline.length > 1 else ''}</div>"
    )


def sparkline(outline: Outline, width: int = 20) -> str:
    """The curve in block characters, with a dot where nothing is finite."""
    means = outline.buckets()[2]
    if len(means) < 2:
        return ""
    parts = [part[~np.isnan(part)] for part in np.array_split(means, min(width, len(means)))]
    levels = np.array([np.sort(part)[len(part) // 2] if len(part) else np.nan for part in parts])
    heights = _Scale(levels, levels).position(levels)
    return "".join("·" if math.isnan(height) else _BLOCKS[round(height * 7)] for height in heights)


class _Scale:
    """Maps values to 0..1: by their logarithm, if most of the curve would otherwise lie flat on the floor."""

    def __init__(self, bounds: Floats, means: Floats) -> None:
        bounds, means = bounds[~np.isnan(bounds)], np.sort(means[~np.isnan(means)])
        self.low, self.high = (float(bounds.min()), float(bounds.max())) if len(bounds) else (math.nan, math.nan)
        self.log = self.low > 0 and self.high / 100 > self.low and bool(means[len(means) // 2] < self.high / 20)

    def position(self, values: Floats) -> Floats:
        # Halving keeps the span between the largest floats finite.
        spread = np.append(values, [self.low, self.high])
        spread = np.log(spread) if self.log else spread / 2
        span = spread[-1] - spread[-2]
        shares: Floats = (spread[:-2] - spread[-2]) / span if span > 0 else values * 0 + 0.5
        return shares

    def labels(self) -> tuple[str, str]:
        if math.isnan(self.low):
            return "", ""
        digits = next((n for n in range(3, 9) if number(self.high, n) != number(self.low, n)), 3)
        return number(self.high, digits), number(self.low, digits)


def _caption(name: str, outline: Outline) -> str:
    caption = f"{escaped(name, 60)} <strong>{number(outline.last) if outline.length else 'no values'}</strong>"
    if outline.not_finite:
        caption += f' <span style="color:{_ALARM}">✗ {outline.not_finite:,} not finite</span>'
    return caption


def _pen(index: int) -> str:
    return (
        f'fill="none" stroke="{_COLOURS[index % len(_COLOURS)]}" stroke-dasharray="{_DASHES[index % len(_DASHES)]}" '
        'stroke-width="1.6" stroke-linecap="round" stroke-linejoin="round" vector-effect="non-scaling-stroke"'
    )


def _plot(outlines: Sequence[Outline], height: int, steps: Sequence[float] = (), pens: Sequence[int] = (0,)) -> str:
    longest = max((outline.length for outline in outlines), default=0)
    if not longest:
        return ""
    curves = [outline.buckets() for outline in outlines]
    scale = _Scale(
        np.concatenate([bound for _, low, _, high in curves for bound in (low, high)]),
        np.concatenate([mean for _, _, mean, _ in curves]),
    )
    along, extent = _axis(longest, steps)
    shapes = [
        f'<path d="M0 0H{_X}M0 {_Y / 2}H{_X}M0 {_Y}H{_X}" stroke="currentColor" opacity=".16" '
        'vector-effect="non-scaling-stroke"/>'
    ]
    for index, outline, (middle, *values) in zip(pens, outlines, curves, strict=True):
        low, mean, high = (_runs(along(middle), (1 - scale.position(part)) * _Y) for part in values)
        if low != high:
            band = "".join(f"M{' '.join(top + bottom[::-1])}Z" for top, bottom in zip(high, low, strict=True))
            shapes.append(f'<path d="{band}" fill="{_COLOURS[index % len(_COLOURS)]}" opacity=".22"/>')
        # "h0" makes a dot of a lone point.
        line = "".join(f"M{' '.join(run)}h0" for run in mean)
        shapes.append(f'<path class="nbddp-curve" d="{line}" {_pen(index)}/>')
        if outline.not_finite:
            ticks = "".join(f"M{x:.0f} {_Y}v-24" for x in along(outline.flaws()))
            shapes.append(f'<path d="{ticks}" stroke="{_ALARM}" stroke-width="2" vector-effect="non-scaling-stroke"/>')
    top, bottom = scale.labels()
    return (
        '<div style="display:grid;grid-template-columns:auto minmax(0,1fr);column-gap:6px;margin-top:4px">'
        f'<div style="display:flex;flex-direction:column;justify-content:space-between;text-align:right;{_SMALL}">'
        f"<div>{top}</div><div>{bottom}</div></div>"
        f'<div><svg role="img" viewBox="0 0 {_X} {_Y}" preserveAspectRatio="none" width="100%" height="{height}" '
        f'style="display:block;overflow:visible;height:{height}px;margin:6px 0">'
        f"<desc>{' '.join(map(sparkline, outlines))}</desc>{''.join(shapes)}</svg></div>"
        f'<div></div><div style="text-align:right;{_SMALL}">'
        f"{'log scale · ' if scale.log else ''}{extent}</div></div>"
    )


def _axis(count: int, steps: Sequence[float]) -> tuple[Callable[[Floats], Floats], str]:
    """Where the values with some indices are drawn, and the axis in words. Steps that go back cannot be an axis."""
    indices = np.unique(np.linspace(0, count - 1, MOST_BUCKETS * 4).astype(int))
    places = np.array([steps[index] for index in indices] if len(steps) >= count else [np.nan])
    if not (np.isfinite(places).all() and (np.diff(places) >= 0).all() and places[0] < places[-1]):
        return lambda at: at * _X / max(count - 1, 1), counted(count, "step")
    shares = (places - places[0]) / (places[-1] - places[0])
    return lambda at: np.interp(at, indices, shares) * _X, f"steps {places[0]:,.10g} to {places[-1]:,.10g}"


def _runs(xs: Floats, ys: Floats) -> list[list[str]]:
    """The points as text, split where a value is missing."""
    points = zip(xs.tolist(), ys.tolist(), strict=True)
    return [
        [f"{x:.0f},{y:.0f}" for x, y in run]
        for missing, run in itertools.groupby(points, lambda point: math.isnan(point[1]))
        if not missing
    ]
