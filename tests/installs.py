"""A wheel, an sdist and a git URL each give a package that trains outside the checkout. Run with `make installs`.

Each goes into a new environment that borrows this one's dependencies, except for Triton.
"""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.common import ROOT


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """From the working tree, as it would be committed."""
    clone = tmp_path_factory.mktemp("sources") / "clone"
    shutil.copytree(
        ROOT, clone, symlinks=True, ignore=lambda folder, names: _local(names) if Path(folder) == ROOT else []
    )
    run("git", "init", cwd=clone)
    run("git", "add", "--all", cwd=clone)
    run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "all", cwd=clone)
    run(sys.executable, "-m", "build", "--sdist", "--wheel", "--outdir", clone.parent, cwd=clone)
    (wheel,), (sdist,) = (clone.parent.glob(pattern) for pattern in ("*.whl", "*.tar.gz"))
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}"}


def _local(names):
    return [name for name in names if name.startswith((".venv", ".git")) and name != ".gitignore"] + [
        name for name in names if name in ("runs", "build", "dist") or name.endswith((".egg-info", "_cache"))
    ]


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_install_trains(kind, sources, tmp_path):
    venv.create(tmp_path / "env")
    python, (site,) = tmp_path / "env/bin/python", tmp_path.glob("env/lib/*/site-packages")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", sources[kind], cwd=tmp_path)
    assert {path.name.partition("-")[0] for path in site.iterdir()} == {"fastgman"}
    shipped = ["py.typed", "data/digits.npz", "evaluation/report.html.jinja"]
    shipped += [f"kernels/{path.name}" for path in (ROOT / "kernels").glob("*.py")]
    assert [name for name in shipped if not (site / "fastgman" / name).is_file()] == []

    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in package.name for word in ("triton", "fastgman")):
            (site / package.name).symlink_to(package)
    absent = "from importlib.util import find_spec; assert not (find_spec('triton') or find_spec('kernels'))"
    run(python, "-c", absent, cwd=tmp_path)
    assert "is at step 3" in run(python.with_name("fastgman"), "train", "--steps=3", "--width=16", cwd=tmp_path)
    assert (tmp_path / "runs/digits/samples.png").exists()
