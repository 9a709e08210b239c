"""The library's messages name fields of quern.h, which the program shows as its own flags."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMENT_OR_LITERAL = re.compile(r"""//.*|'(?:\\.|[^'\\])'|"((?:\\.|[^"\\\n])*)["]""")


def found_in_strings(pattern):
    """Each match in the library's string literals, with a file that has it."""
    return {
        match: str(path.relative_to(ROOT))
        for path in (ROOT / "src").rglob("*")
        if path.suffix in {".c", ".h", ".cu", ".cuh"}
        for literal in COMMENT_OR_LITERAL.findall(path.read_text())
        for match in re.findall(pattern, literal)
    }


def test_no_message_names_a_flag():
    assert found_in_strings(r"(?<![\w-])--[a-z][\w-]*") == {}


def test_each_named_field_is_public_and_has_a_flag():
    table = (ROOT / "apps" / "server" / "flags.c").read_text()
    flags = dict(re.findall(r'\{"(\w+)", "(--[\w-]+)"\}', table))
    named = found_in_strings(r"`(\w+)[`=]")
    assert "context" in named
    assert {field: path for field, path in named.items() if field not in flags} == {}
    header = (ROOT / "include" / "quern.h").read_text()
    assert [field for field in flags if not re.search(rf"[ *]{field};", header)] == []
    pages = ROOT / "docs" / "reference"
    manual = "".join((pages / name).read_text() for name in ("cli.md", "server.md"))
    assert [flag for flag in flags.values() if f"`{flag}" not in manual] == []
