"""The manual, held to the files and the command line that it describes."""

import re
import shlex
from pathlib import Path

import click
import pytest

from mlx_mlm.cli import main
from mlx_mlm.cli.spelling import respelled

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_scripts_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for script in re.findall(r"scripts/\w+(?:\.py)?", page.read_text("utf-8")):
        assert (ROOT / script).is_file()


@each_page
def test_the_commands_shown_parse(page):
    blocks = "\n".join(BLOCK.findall(page.read_text("utf-8"))).replace("\\\n", "")
    for line in re.findall(r"^(?:\$ )?mlx-mlm (.*)", blocks, re.MULTILINE):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_context(line, respelled(command, words))


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in prose(PAGES[0]) for page in PAGES[1:])
