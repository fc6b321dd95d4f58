"""What the manual links to and names exists."""

import re
from contextlib import suppress
from pathlib import Path

import pytest
from splatlabel.pipelines.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}
CURRENT = {path: text for path, text in PAGES.items() if path.name != "CHANGELOG.md"}  # that also names what is gone
FENCED = re.compile(r"^```.*?^```", re.MULTILINE | re.DOTALL)
OPTION = re.compile(r"(?<![\w-])--[a-z][\w-]*")
COMMAND = re.compile(r"(?:^|`|operator )(?:splatlabel|\./run) ((?:train )?[a-z]+)\b([^`#\n]*)", re.MULTILINE)


def anchors(text):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture
def options_of(capsys):
    def options_of(command):
        with suppress(SystemExit):
            main([*command.split(), "--help"])
        return set(OPTION.findall(capsys.readouterr().out))

    return options_of


def test_links_resolve():
    links = [(page, link) for page, text in PAGES.items() for link in re.findall(r"\]\((?!https://)([^)]+)\)", text)]
    broken = []
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = (page.parent / name).resolve() if name else page
        if not target.exists() or (anchor and anchor not in anchors(PAGES[target])):
            broken.append(f"{page.name}: {link}")
    assert links
    assert broken == []


def test_the_readme_lists_every_page():
    assert [
        page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name}) |" not in PAGES[ROOT / "README.md"]
    ] == []


def test_named_files_exist():
    pattern = r"[` ]((?:benchmarks|dagster_project|infra|models|pipelines|storage|tests)/[\w./-]*)"
    names = {name for text in CURRENT.values() for name in re.findall(pattern, text)}
    assert names
    assert [name for name in names if not (ROOT / name).exists()] == []


def test_commands_have_the_options_that_are_shown(options_of):
    shown = {}
    for text in CURRENT.values():
        for code in (*FENCED.findall(text), *re.findall(r"`[^`]+`", FENCED.sub("", text))):
            for command, rest in COMMAND.findall(code):
                shown.setdefault(command, {"--help"}).update(OPTION.findall(rest))
    del shown["test"]  # ./run's own
    assert {command: missing for command in shown if (missing := shown[command] - options_of(command))} == {}


def test_every_command_is_described():
    manual = "".join(CURRENT.values())
    assert [name for name, *_ in COMMANDS if not re.search(rf"(`|splatlabel ){name}\b", manual)] == []
