#!/usr/bin/env python3
"""Draws docs/speed.svg from the rows of docs/performance.md whose ratio is in bold."""

import re
from dataclasses import dataclass
from html import escape
from itertools import groupby
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
WIDTH, MARGIN, BARS_AT, LONGEST = 760, 20, 270, 380
BAR, ROW, HEADING = 13, 38, 30
OURS, THEIRS = "#1f6feb", "#a8b1bb"
HEADLINE = re.compile(r"\| (.+) \| (.+) \| ([\d,.]+) \| ([\d,.]+) \| \*\*([\d.]+)\*\* \|")


@dataclass(frozen=True)
class Row:
    machine: str  # the heading above its table
    model: str
    work: str
    ours: str
    theirs: str
    ratio: float


def read_rows(page: str) -> list[Row]:
    rows, heading = [], ""
    for line in page.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif found := HEADLINE.fullmatch(line):
            rows.append(Row(heading, found[1], found[2], found[3], found[4], float(found[5])))
    return rows


def text(x: float, y: int, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def bar(y: int, length: float, colour: str, label: str) -> str:
    box = f'<rect x="{BARS_AT}" y="{y}" width="{length:.0f}" height="{BAR}" fill="{colour}"/>'
    return box + text(BARS_AT + length + 6, y + BAR - 2, label, 'font-size="12"')


def draw(rows: list[Row]) -> str:
    """Each pair of bars is scaled so that llama.cpp's has the same length."""
    unit = LONGEST / max(row.ratio for row in rows)
    parts = [
        text(MARGIN, 30, "Tokens a second, on stand-ins", 'font-weight="bold"'),
        bar(12, 2 * BAR, OURS, "Quern"),
        bar(13 + BAR, 2 * BAR, THEIRS, "llama.cpp"),
    ]
    y = 44
    for machine, group in groupby(rows, lambda row: row.machine):
        parts.append(text(MARGIN, y + HEADING - 8, machine, 'font-weight="bold"'))
        y += HEADING
        for row in group:
            parts.append(text(MARGIN, y + BAR + 5, f"{row.model}, {row.work}"))
            parts.append(bar(y, unit * row.ratio, OURS, f"{row.ours} ({row.ratio:.1f}x)"))
            parts.append(bar(y + BAR + 1, unit, THEIRS, row.theirs))
            y += ROW
    return "\n".join(
        (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 8}" width="{WIDTH}"'
            ' font-family="sans-serif" font-size="14" fill="#1f2328">',
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            *parts,
            "</svg>\n",
        )
    )


if __name__ == "__main__":
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    (DOCS / "speed.svg").write_text(draw(read_rows(page)), encoding="utf-8")
