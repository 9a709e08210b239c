"""The project stands alone, and the files and headings that its manual names exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
FOLDERS = [
    "apps",
    "bench",
    "deploy",
    "docs",
    "examples",
    "include",
    "packaging",
    "python",
    "src",
    "tests",
    "tools",
    ".ci",
]

# The folder "shared" beside the checkout: as a path, or joined to one in Python.
BESIDE_THE_CHECKOUT = re.compile(r"""\.\./shared\b|(?:/ |joinpath\()["']shared["'/]""")
# A path from the root that opens a code span, a link or a command, and has no wildcard.
OWN_PATH = re.compile(rf"(?:`|\((?:\.\./)*|^    )((?:{'|'.join(FOLDERS)})/[\w./@-]*)(?=[`)#\s]|$)")
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)(?:#([^)\s]+))?\)")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def project_lines():
    """Of every text file but the fixtures and this one, as ("FILE:NUMBER", line)."""
    nested = (path for folder in FOLDERS for path in (ROOT / folder).rglob("*"))
    for path in sorted([*ROOT.iterdir(), *nested]):
        name = path.relative_to(ROOT)
        if not path.is_file() or path == Path(__file__) or name.parts[:2] == ("tests", "fixtures"):
            continue
        data = path.read_bytes()
        if b"\0" not in data:
            for number, line in enumerate(data.decode(errors="replace").splitlines(), 1):
                yield f"{name}:{number}", line


def test_only_ci_knows_the_folder_beside_the_checkout():
    places = [place for place, line in project_lines() if BESIDE_THE_CHECKOUT.search(line)]
    assert {place.split(":")[0] for place in places} == {".ci/run"}, places


def test_files_that_the_manual_names_exist():
    missing = [
        (place, path)
        for place, line in project_lines()
        if place.startswith(("README.md", "docs/"))
        for path in OWN_PATH.findall(line)
        if not (ROOT / path).exists()
    ]
    assert missing == []


def test_pages_that_the_sources_name_exist():
    missing = [
        (place, path)
        for place, line in project_lines()
        for path in re.findall(r"(?<![\w/])docs/[\w/-]+\.md", line)
        if not (ROOT / path).exists()
    ]
    assert missing == []


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub derives them from headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    return [
        ((page.parent / path).resolve() if path else page, anchor)
        for path, anchor in LINK.findall(prose(page))
    ]


def test_links_lead_to_a_file_and_a_heading():
    broken = [
        (page.name, target.name, anchor)
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_contents_list_every_page():
    contents = ROOT / "docs" / "README.md"
    listed = {target for target, _ in links(contents)} | {contents}
    assert {page.resolve() for page in (ROOT / "docs").rglob("*.md")} - listed == set()
