import ast
import inspect
import re
from dataclasses import dataclass

import pytest

import fastgman
from docs.build import TABLES, with_fresh_tables
from fastgman import Trainer
from tests.support.common import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
TEXTS = {page: page.read_text("utf-8") for page in PAGES}
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", text, re.DOTALL) for page, text in TEXTS.items()}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(page, tmp_path, monkeypatch):
    fit, sweep = Trainer.fit, fastgman.sweep
    monkeypatch.setattr(fastgman, "sweep", lambda *args, steps, **options: sweep(*args, steps=min(steps, 2), **options))
    monkeypatch.setattr(Trainer, "fit", lambda trainer, steps, **options: fit(trainer, min(steps, 2), **options))
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {})


def test_the_generated_tables_are_those_of_the_source():
    assert {name for text in TEXTS.values() for name in re.findall(r"<!-- generated: (\w+)", text)} == set(TABLES)
    assert [page.name for page, text in TEXTS.items() if with_fresh_tables(text) != text] == [], "run `make docs`"


def anchors_of(text):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", text, flags=re.DOTALL), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page, text):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", re.sub(r"```.*?```", "", text, flags=re.DOTALL)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors_of(target.read_text("utf-8"))):
            broken.append(link)
    return broken


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert broken_links(page, TEXTS[page]) == []


def test_the_link_check_fails_on_a_missing_file_or_heading():
    text = "[a](docs/method.md#objectives) [b](docs/method.md#nothing) [c](docs/nothing.md) [d](#nothing)"
    assert broken_links(PAGES[0], text) == ["docs/method.md#nothing", "docs/nothing.md", "#nothing"]


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    named = re.findall(r"`((?:\w+/)+\w+\.py)`", TEXTS[page])
    assert [name for name in named if not ((ROOT / name).exists() or (ROOT / "fastgman" / name).exists())] == []


def undocumented(thing):
    """Read from the source, since Python makes up a docstring for a dataclass or a named tuple."""
    node = ast.parse(inspect.cleandoc("\n" + inspect.getsource(thing))).body[0]
    methods = [each for each in node.body if isinstance(each, ast.FunctionDef)] if inspect.isclass(thing) else []
    return [each.name for each in (node, *methods) if not each.name.startswith("_") and not ast.get_docstring(each)]


def test_every_public_name_has_a_docstring():
    modules = fastgman, fastgman.functional, fastgman.nn
    public = [getattr(module, name) for module in modules for name in module.__all__]
    assert [name for thing in public if callable(thing) for name in undocumented(thing)] == []


def test_the_docstring_check_fails_on_a_bare_dataclass():
    @dataclass
    class Bare:
        size: int

        def area(self):
            return self.size**2

    assert undocumented(Bare) == ["Bare", "area"]
