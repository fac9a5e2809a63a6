"""Ratios as bars on a logarithmic scale, in SVG."""

import math
from html import escape
from typing import NamedTuple

_LEFT, _PLOT, _TOP, _STEP = 340, 420, 64, 26
_NOISE = 1.25  # Runs on a virtual machine differ by this much.
AHEAD, BEHIND, LEVEL = "#2b6cb0", "#dd7a1e", "#8a8f98"


class Bar(NamedTuple):
    label: str
    ratio: float


def draw(title, bars):
    powers = [math.log2(bar.ratio) for bar in bars]
    low, high = math.floor(min([-1, *powers])), math.ceil(max([1, *powers]))
    bottom = _TOP + _STEP * len(bars)
    width, height = _LEFT + _PLOT + 70, bottom + 34

    def x(ratio):
        return round(_LEFT + _PLOT * (math.log2(ratio) - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'role="img" font-family="sans-serif" font-size="13" fill="#222">',
        f'<title>{escape(title)}</title><rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{escape(title)}</text>',
        '<text x="12" y="44" fill="#555">Blue is ahead, orange is behind, and grey is too close to tell.</text>',
    ]
    for ratio in (2.0**power for power in range(low, high + 1)):
        parts.append(f'<path d="M{x(ratio)} {_TOP - 6}V{bottom}" stroke="{"#555" if ratio == 1 else "#ddd"}"/>')
        parts.append(f'<text x="{x(ratio)}" y="{bottom + 18}" text-anchor="middle" fill="#555">{ratio:g}x</text>')
    for number, bar in enumerate(bars):
        y, (start, end) = _TOP + _STEP * number, sorted((x(1), x(bar.ratio)))
        colour = AHEAD if bar.ratio > _NOISE else BEHIND if bar.ratio < 1 / _NOISE else LEVEL
        parts += [
            f'<text x="12" y="{y + 13}">{escape(bar.label)}</text>',
            f'<rect x="{start}" y="{y}" width="{max(end - start, 1):.1f}" height="16" fill="{colour}"/>',
            f'<text x="{width - 12}" y="{y + 13}" text-anchor="end">{bar.ratio:.2f}x</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
