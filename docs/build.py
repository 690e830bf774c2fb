"""`make docs`: rewrite the manual's generated tables, and build the API reference into build/api."""

import re
import sys
import warnings
from dataclasses import fields
from pathlib import Path

import pdoc
import pdoc.doc
import pdoc.render

import fastgman
from bench import pages
from fastgman.config.presets import PRESETS

DOCS = Path(__file__).parent
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def settings_table() -> list[list[str]]:
    rows = [["Setting", "Default", "Meaning", "Allowed"]]
    for setting in fields(fastgman.Config):
        meaning, allowed = setting.metadata["meaning"], setting.metadata["rule"].allowed
        rows.append([f"`{setting.name}`", f"`{setting.default!r}`", meaning, re.sub(r"'(.*?)'", r"`\1`", allowed)])
    return rows


def presets_table() -> list[list[str]]:
    rows = [["Preset", "Sets"]]
    for name, settings in PRESETS.items():
        rows.append([f"`{name}`", ", ".join(f"`{key}={value!r}`" for key, value in settings.items())])
    return rows


def stats_table() -> list[list[str]]:
    members = pdoc.doc.Class("fastgman", "Stats", fastgman.Stats, ("fastgman", "Stats")).members
    rows = [["Field", "Shape", "Meaning"]]
    return rows + [[f"`{name}`", *members[name].docstring.split(" ", 1)] for name in fastgman.Stats._fields]


TABLES = {"settings": settings_table, "presets": presets_table, "stats": stats_table} | pages.TABLES


def with_fresh_tables(page: str) -> str:
    def table(match: re.Match[str]) -> str:
        header, *rows = (f"| {' | '.join(row)} |\n" for row in TABLES[match[2]]())
        rule = "|---" * (header.count(" | ") + 1) + "|\n"
        return "".join([match[1], header, rule, *rows, match[3]])

    return _GENERATED.sub(table, page)


def public_api() -> pdoc.doc.Module:
    """pdoc reads a module's own attributes, so the names that fastgman imports lazily are imported first."""
    vars(fastgman).update({name: getattr(fastgman, name) for name in fastgman.__all__})
    return pdoc.doc.Module(fastgman)


def build_reference(out: Path) -> None:
    public_api()
    pdoc.render.configure(docformat="google", show_source=False)
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # pdoc only warns of a name or an annotation that it cannot resolve
        pdoc.pdoc("fastgman", output_directory=out)


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(with_fresh_tables(path.read_text("utf-8")), "utf-8")
    build_reference(Path(sys.argv[1]))
