"""Files are replaced whole, and only if they are fastgman's own."""

import os
import shutil

import pytest

from fastgman import RunError
from fastgman.utils.files import RECORD, Output, replacing


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    path = tmp_path / "a.npy"
    with Output(path, "sample").open() as slow:
        slow.write(b"slow ")
        Output(path, "sample").write(b"the quick writer's")
        assert path.read_bytes() == b"the quick writer's"
        slow.write(b"writer's")
    assert path.read_bytes() == b"slow writer's"
    Output(path, "sample").write(b"again")
    assert sorted(os.listdir(tmp_path)) == [RECORD, "a.npy"]


def test_an_output_has_the_permissions_of_any_new_file(tmp_path):
    (tmp_path / "usual").touch()
    Output(tmp_path / "a.csv", "table").write(b"a,b\n")
    assert (tmp_path / "a.csv").stat().st_mode == (tmp_path / "usual").stat().st_mode


@pytest.mark.parametrize("name", ["a.csv", "a b\n[c].png", "é" * 125 + ".gif", os.fsdecode(b"\xff.json")], ids=ascii)
def test_its_own_output_is_replaced_even_after_the_folder_has_moved(tmp_path, name):
    Output(tmp_path / "old" / name, "table").write(b"first")
    shutil.copytree(tmp_path / "old", tmp_path / "new")
    Output(tmp_path / "new" / name, "table").write(b"second")
    assert (tmp_path / "new" / name).read_bytes() == b"second"


@pytest.mark.parametrize("case", ["made", "edited", "copied", "linked", "of another kind"])
def test_any_other_file_is_refused_unless_overwrite_is_given(tmp_path, case):
    ours, path = tmp_path / "ours.csv", tmp_path / "a.csv"
    Output(ours, "table").write(b"1234")
    if case in ("edited", "linked", "of another kind"):
        Output(path, "report" if case == "of another kind" else "table").write(b"1234")
    if case in ("made", "edited"):
        path.write_bytes(b"1235")
    elif case == "copied":
        shutil.copy(ours, path)
    elif case == "linked":
        path.unlink()
        path.symlink_to(ours)
    with pytest.raises(RunError, match=r"a\.csv exists.*--overwrite"):
        Output(path, "table")
    Output(path, "table", overwrite=True).write(b"new")
    assert (path.read_bytes(), ours.read_bytes()) == (b"new", b"1234")


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    output = Output(tmp_path / "a.html", "report")
    output.path.write_text("mine")
    with pytest.raises(RunError, match="exists"):
        output.write(b"report")
    assert os.listdir(tmp_path) == ["a.html"]
    assert output.path.read_text() == "mine"


@pytest.mark.parametrize(("name", "message"), [("folder", "is not a file"), ("file/deeper/a.png", "is not a folder")])
def test_a_path_that_cannot_be_written_is_refused_at_once(tmp_path, name, message):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match=message):
        Output(tmp_path / name, "sample", overwrite=True)


def test_what_a_killed_writer_left_is_cleared_later(tmp_path):
    abandoned, recent, users = (tmp_path / f".a.{part}.partial" for part in ("0123abcd", "4567abcd", "mine"))
    for path in (abandoned, recent, users):
        path.touch()
    for path in (abandoned, users):
        os.utime(path, (0, 0))
    with replacing(tmp_path / "a"):
        pass
    assert set(tmp_path.iterdir()) == {tmp_path / "a", recent, users}
