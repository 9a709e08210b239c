"""The table of folders in docs/internals/architecture.md, held against the sources."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {".c", ".h", ".cu", ".cuh", ".comp", ".glsl"}


def read_rules():
    """For each folder, all that it may include."""
    text = (ROOT / "docs" / "internals" / "architecture.md").read_text()
    rows = re.findall(r"^\| `((?:include|src|apps)[^`]*)` \|.*\| ([^|]*) \|$", text, re.M)
    folders = {
        str(path.relative_to(ROOT)): cell
        for pattern, cell in rows
        for path in ROOT.glob(pattern)
        if path.is_dir()
    }
    phrases = {
        "nothing": [],
        "the public header": ["include"],
        "the rest of runtime": [name for name in folders if name.startswith("src/runtime/")],
        # The public functions are declared in the public header.
        "all of `src`": [name for name in folders if name not in ("src/api", "apps")],
    }

    def close(folder, reached):
        if folder not in reached:
            reached.add(folder)
            for word in folders[folder].split(", "):
                for other in phrases.get(word, [f"src/{word}"]):
                    close(other, reached)
        return reached

    return {folder: close(folder, set()) for folder in folders}


RULES = read_rules()


def folder_of(path):
    return next((name for name in RULES if path.is_relative_to(ROOT / name)), None)


def breaches(source, text):
    if not (folder := folder_of(source)):
        yield f"{source} is in no folder of the table"
        return
    for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', text, re.M):
        for base in (source.parent, ROOT / "include", ROOT / "src", ROOT / "apps"):
            target = Path(os.path.normpath(base / name))
            if target.is_file() and folder_of(target) not in RULES[folder]:
                yield f"{source.relative_to(ROOT)} may not include {name}"


def test_sources_include_only_what_the_table_allows():
    sources = [
        path
        for top in ("include", "src", "apps")
        for path in (ROOT / top).rglob("*")
        if path.suffix in SOURCES
    ]
    assert {folder_of(path) for path in sources} >= RULES.keys()
    assert [line for path in sources for line in breaches(path, path.read_text())] == []


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("src/models/new.c", '#include "backends/cpu/cpu.h"'),
        ("src/backends/cpu/new.c", '#include "../reference/ops.h"'),
        ("src/backends/cpu/new.c", '#include "runtime/state/pages.h"'),
        ("src/backends/gpu/new.c", '#include "backends/cuda/plan.h"'),
        ("src/backends/metal/new.c", '#include "backends/vulkan/driver.h"'),
        ("src/backends/vulkan/new.c", '#include "backends/cuda/plan.h"'),
        ("src/runtime/schedule/new.c", "#  include <quern.h>"),
        ("src/runtime/schedule/new.c", '#include "engine/memory_plan.h"'),
        ("src/runtime/state/new.c", '#include "runtime/experts/expert_cache.h"'),
        ("apps/cli/new.c", '#include "engine/engine.h"'),
        ("src/api/new.c", '#include "cli/options.h"'),
        ("src/engine/new.c", '#include "api/api.h"'),
        ("src/unlisted/new.c", ""),
    ],
)
def test_a_breach_is_seen(source, line):
    assert len(list(breaches(ROOT / source, line))) == 1
