import errno
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fdnn import FDNNError
from fdnn.cli.output_directory import MANIFEST_NAME, Record, open_output_directory
from tests.helpers import ROOT


def write_output(directory, name, content):
    """One run with --overwrite that writes one file, and deletes the other outputs of its group."""
    with (
        open_output_directory(directory, overwrite=True) as output,
        output.write_files(Record(group="a")) as stage_file,
    ):
        stage_file(name).write_text(content)


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(["a.png", "b.png", "c.png"])), max_size=8))
def test_output_directory_never_changes_user_files(operations):
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory, user_files = Path(temporary_directory), {}
        for index, (is_user_write, name) in enumerate(operations):
            if is_user_write:
                (directory / name).write_text(user_files.setdefault(name, f"user {index}"))
            elif name in user_files:
                with pytest.raises(FDNNError, match="even --overwrite keeps it"):
                    write_output(directory, name, f"output {index}")
            else:
                write_output(directory, name, f"output {index}")
                actual_files = {path.name: path.read_text() for path in directory.glob("*.png")}
                assert actual_files == user_files | {name: f"output {index}"}
            assert all((directory / name).read_text() == content for name, content in user_files.items())


def test_output_directory_keeps_copy_of_output_and_symlink(tmp_path):
    write_output(tmp_path, "a.png", "first")
    shutil.copy(tmp_path / "a.png", tmp_path / "copy.png")
    (tmp_path / "a.png").unlink()
    (tmp_path / "a.png").symlink_to("copy.png")
    for name in ("a.png", "copy.png"):
        with pytest.raises(FDNNError, match="not recorded"):
            write_output(tmp_path, name, "second")


def test_write_files_keeps_file_created_during_write(tmp_path):
    path = tmp_path / "a.mp4"
    with (
        pytest.raises(FDNNError),
        open_output_directory(tmp_path, True) as output,
        output.write_files(Record()) as stage_file,
    ):
        stage_file("a.mp4").write_text("output")
        path.write_text("user")
    assert path.read_text() == "user" and list(tmp_path.iterdir()) == [path]


def test_write_files_reports_full_disk_as_write_error(tmp_path):
    with (
        pytest.raises(FDNNError, match=r"Cannot write to .*No space"),
        open_output_directory(tmp_path) as output,
        output.write_files(Record()),
    ):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_open_output_directory_deletes_files_of_killed_run_only(tmp_path):
    program = """
import os, pathlib, sys
from fdnn.cli.output_directory import Record, open_output_directory
with open_output_directory(pathlib.Path(sys.argv[1])) as output, output.write_files(Record()) as stage_file:
    stage_file("a.png").write_text("partial")
    os._exit(9)
"""
    with open_output_directory(tmp_path) as output, output.write_files(Record()) as stage_file:
        stage_file("b.png").write_text("concurrent")
        assert subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT).returncode == 9
    assert [path.read_text() for path in tmp_path.glob(".*/*")] == ["partial"]
    with open_output_directory(tmp_path):
        pass
    assert sorted(path.name for path in tmp_path.iterdir()) == [MANIFEST_NAME, "b.png"]


def test_manifest_cannot_name_file_outside_directory(tmp_path):
    write_output(tmp_path, "a.png", "content")
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / MANIFEST_NAME).write_text((tmp_path / MANIFEST_NAME).read_text().replace("a.png", "../a.png"))
    write_output(tmp_path / "out", "b.png", "content")
    assert (tmp_path / "a.png").exists()


def test_manifest_survives_truncation_and_directory_rename(tmp_path):
    write_output(tmp_path / "old", "a.png", "first")
    with (tmp_path / "old" / MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n{"path": "b.p')
    directory = (tmp_path / "old").rename(tmp_path / "new")
    for content in ("second", "third"):
        write_output(directory, "a.png", content)
        assert (directory / "a.png").read_text() == content
