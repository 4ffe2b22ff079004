"""Links in the manual, and mentions of its pages anywhere, lead somewhere."""

import re

from conftest import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
FOLDERS = [
    "bench",
    "cmake",
    "examples",
    "include",
    "kernels",
    "packaging",
    "python",
    "scripts",
    "src",
    "tests",
]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.name}: {link}")
    assert links and broken == []


def test_paths_in_the_manual():
    pattern = rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/-]+\.\w+"
    pages = [page for page in PAGES if page.name != "CHANGELOG.md"]
    paths = {path for page in pages for path in re.findall(pattern, page.read_text())}
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_pages_that_the_source_names():
    files = [ROOT / "Makefile", *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.*"))]
    texts = [path.read_text(errors="ignore") for path in files if path.suffix != ".pyc"]
    names = {name for text in texts for name in re.findall(r"\bdocs/[\w/-]+\.md", text)}
    assert names and [name for name in names if not (ROOT / name).exists()] == []
