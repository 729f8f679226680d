"""The manual, held to the files and the command line that it describes."""

import re
import runpy
import shlex
from pathlib import Path

import click
import pytest

from mlx_mlm.cli import main
from mlx_mlm.cli.spelling import respelled

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FLAGS, PERFORMANCE = ROOT / "docs" / "flags.md", ROOT / "docs" / "performance.md"
BLOCK = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def code(page):
    return "\n".join(BLOCK.findall(page.read_text("utf-8"))).replace("\\\n", "")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_and_scripts_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    for script in re.findall(r"(?:scripts|benchmarks)/\w+(?:\.py)?", page.read_text("utf-8")):
        assert (ROOT / script).is_file()


@each_page
def test_the_commands_shown_parse(page):
    for line in re.findall(r"^(?:\$ )?mlx-mlm (.*)", code(page), re.MULTILINE):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.get_command(click.Context(command), words.pop(0))
        command.make_context(line, respelled(command, words))


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in prose(PAGES[0]) for page in PAGES[1:])


def test_the_flag_reference_is_current():
    current = runpy.run_path(str(ROOT / "scripts" / "write_flags.py"))["page"]()
    assert FLAGS.read_text("utf-8") == current, "docs/flags.md is stale. Run: python scripts/write_flags.py"


def test_every_flag_that_the_manual_names_is_in_the_reference():
    known = set(re.findall(r"--[\w-]+", FLAGS.read_text("utf-8")))
    for page in set(PAGES) - {PERFORMANCE}:
        named = set(re.findall(r"`(--[\w-]+)", prose(page))) - known
        assert {name.replace("--no-", "--") for name in named} - {"--help"} <= known, page.name


def test_the_readme_quotes_only_measured_figures():
    section = prose(PAGES[0]).split("## Speed and memory")[1].split("\n## ")[0]
    quoted, measured = (set(re.findall(r"\d+\.\d+", text)) for text in (section, prose(PERFORMANCE)))
    assert quoted and quoted <= measured


def test_every_benchmark_is_shown_with_a_command_that_parses(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(click.Path, "convert", lambda _type, value, *_: value)  # The data is not in the repository.
    runner = runpy.run_path(str(ROOT / "benchmarks" / "run.py"))
    shown = set()
    for line in re.findall(r"benchmarks/run\.py (\w.*)", code(PERFORMANCE)):
        name, *words = (word for word in shlex.split(line, comments=True) if word not in ("--json", "--help"))
        if "--help" not in line:
            runner["command_of"](name).make_context(name, words)
        shown.add(name)
    assert shown == set(runner["BENCHMARKS"])
