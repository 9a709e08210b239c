"""The README's chart says what the page of figures does."""

import importlib.util
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def test_the_chart_has_every_bold_row_of_the_figures():
    spec = importlib.util.spec_from_file_location("chart", ROOT / "bench" / "chart.py")
    chart = sys.modules["chart"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(chart)
    page = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    rows = chart.read_rows(page)
    assert len(rows) == len(re.findall(r"\*\*[\d.]+\*\*", page)) > 0
    assert (ROOT / "docs" / "speed.svg").read_text(encoding="utf-8") == chart.draw(rows)
