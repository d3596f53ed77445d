#!/usr/bin/env python3
"""Draws the benchmarks' table, from standard input, as SVG: each time as a multiple of its peer's."""

import html
import math
import re
import sys
from collections.abc import Iterable, Iterator

ROW = re.compile(r"\| ([^|]+) \|[^|]*\| ([^|]+) [\d.]+ \S+ \| ([\d.]+)×( the speed)? \|")
LABELS_END = 470
EQUAL = 760
PIXELS_PER_TENFOLD = 110
LINE = 20


def ratios(lines: Iterable[str]) -> Iterator[tuple[str, float]]:
    for found in filter(None, map(ROW.match, lines)):
        measure, peer, ratio, is_speed = found.groups()
        label = f"{measure} / {peer}".replace("`", "")
        yield label, 1 / float(ratio) if is_speed else float(ratio)


def draw(rows: list[tuple[str, float]]) -> Iterator[str]:
    height = LINE * (len(rows) + 2)
    yield f'<svg xmlns="http://www.w3.org/2000/svg" width="1000" height="{height}" font-family="sans-serif" font-size="12">'
    yield '<rect width="100%" height="100%" fill="white"/>'
    yield f'<text x="{EQUAL}" y="14" text-anchor="middle">faster | slower</text>'
    for number, (label, ratio) in enumerate(rows, 1):
        top = LINE * number + 4
        end = EQUAL + PIXELS_PER_TENFOLD * math.log10(ratio)
        colour = "#2b6cb0" if ratio <= 1 else "#dd6b20"
        yield f'<text x="{LABELS_END}" y="{top + 11}" text-anchor="end">{html.escape(label)}</text>'
        yield f'<rect x="{min(end, EQUAL):.1f}" y="{top}" width="{abs(end - EQUAL):.1f}" height="14" fill="{colour}"/>'
        yield f'<text x="{max(end, EQUAL) + 6:.1f}" y="{top + 11}">{ratio:.3g}×</text>'
    yield f'<path d="M{EQUAL} {LINE}V{height - 10}" stroke="black"/></svg>'


print("\n".join(draw(list(ratios(sys.stdin)))))
