"""A bar chart of ratios, as SVG."""

import math
from html import escape

WIDTH, LABELS, ROW_HEIGHT, TOP = 760, 330, 22, 46
OCTAVES = range(-2, 6)


def position(speed_up: float) -> float:
    octave = min(max(math.log2(speed_up), OCTAVES[0]), OCTAVES[-1])
    return LABELS + (octave - OCTAVES[0]) / (len(OCTAVES) - 1) * (WIDTH - LABELS - 50)


def text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.0f}" y="{y}" text-anchor="{anchor}">{escape(words)}</text>'


def draw(bars: list[tuple[str, float]]) -> str:
    """Each bar is a label, and how many times as fast as its peer softverbs is."""
    bottom, even = TOP + ROW_HEIGHT * len(bars), position(1)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 8}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        text(WIDTH / 2, 16, "How many times as fast as its peer softverbs is", "middle"),
    ]
    for octave in OCTAVES:
        x, colour = position(2**octave), "#ddd" if octave else "black"
        parts.append(f'<path d="M{x:.0f} {TOP - 4}V{bottom}" stroke="{colour}"/>')
        parts.append(text(x, TOP - 8, f"{2**octave:g}", "middle"))
    for index, (label, speed_up) in enumerate(bars):
        y, end = TOP + ROW_HEIGHT * index, position(speed_up)
        colour = "#2a7ab0" if speed_up >= 1 else "#d9822b"
        parts.append(
            f'<path d="M{even:.0f} {y + 10}H{end:.0f}" stroke="{colour}" stroke-width="14"/>'
        )
        parts.append(text(LABELS - 8, y + 14, label, "end"))
        parts.append(text(max(even, end) + 4, y + 14, f"{speed_up:.2f}", "start"))
    return "\n".join([*parts, "</svg>\n"])
