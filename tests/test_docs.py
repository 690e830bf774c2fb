import dataclasses
import re

import pytest

import fastgman
from fastgman import Config, Trainer
from fastgman.config.presets import PRESETS
from tests.support.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = {page.name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_the_examples_run(page, tmp_path, monkeypatch):
    fit = Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda trainer, steps, **options: fit(trainer, min(steps, 2), **options))
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {})


def test_the_settings_page_has_every_setting_with_its_default_and_every_preset():
    page = (ROOT / "docs" / "settings.md").read_text("utf-8")
    for setting in dataclasses.fields(Config):
        assert f"| `{setting.name}` | `{setting.default!r}` |".replace("'", '"') in page
    for preset in PRESETS:
        assert f"| `{preset}` |" in page


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_every_public_name_has_a_docstring():
    public = [getattr(fastgman, name) for name in fastgman.__all__ if name != "__version__"]
    public += [getattr(module, name) for module in (fastgman.functional, fastgman.nn) for name in module.__all__]
    classes = (Trainer, fastgman.Run, fastgman.Evaluator, fastgman.nn.DiscriminatorBank)
    public += [member for each in classes for name, member in vars(each).items() if not name.startswith("_")]
    assert [each for each in public if not each.__doc__] == []
