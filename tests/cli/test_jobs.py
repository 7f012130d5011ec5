import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fdnn.cli.jobs import plan_jobs
from fdnn.cli.output_directory import Record, open_output_directory


def assign_names(root, names, arguments=("in",), ignores_case=False):
    """Creates the files in `root`/in and records a run. Returns the output name and group of each input."""
    for name in names:
        (path := root / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (1, 1)).save(path, "PNG" if path.suffix == ".MOV" else None)
    with open_output_directory(root / "out") as directory:
        directory._ignores_case = ignores_case
        jobs = plan_jobs([root / argument for argument in arguments], directory, False, has_crops=True).jobs
        for job in jobs:
            with directory.write_files(Record(job.input_id, job.output_name, job.group)):
                pass
    return {job.input_path.relative_to(root / "in").as_posix(): (job.output_name, job.group) for job in jobs}


@pytest.mark.parametrize(
    "expected",
    [
        {"A.png": ("A.png", "A"), "a.png": ("a.png", "a"), "x/a.png": ("x/a.png", "x/a")},
        {"\u00e9.png": ("\u00e9.png", "\u00e9"), "e\u0301.png": ("e\u0301.png", "e\u0301")},
        {"a.bmp": ("a.bmp.png", "a.bmp"), "a.png": ("a.png", "a")},
        {"a.jpg": ("a.jpg", "a"), "a.png": ("a.png", "a.png")},
        {"a.PNG": ("a-3.png", "a-3"), "a.png": ("a.png", "a"), "a-2.png": ("a-2.png", "a-2")},
        {"IMG.MOV": ("IMG.mov", ""), "IMG.webp": ("IMG.png", "IMG")},
    ],
)
def test_plan_jobs_names_outputs(tmp_path, expected):
    assert assign_names(tmp_path, expected) == expected


def test_plan_jobs_numbers_names_that_file_system_treats_as_one(tmp_path):
    actual = assign_names(tmp_path, ["A.png", "a.png"], ignores_case=True)
    assert actual == {"A.png": ("A.png", "A"), "a.png": ("a-2.png", "a-2")}


def test_plan_jobs_keeps_numbers_of_files_that_are_named_directly(tmp_path):
    names = ["2020/a.png", "2021/a.png"]
    assign_names(tmp_path, names, [f"in/{name}" for name in names])
    names.insert(0, "2019/a.png")
    actual = assign_names(tmp_path, names, [f"in/{name}" for name in names])
    assert [actual[name][0] for name in names] == ["a-3.png", "a.png", "a-2.png"]


def test_plan_jobs_processes_file_once_and_its_link_separately(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "link.png").symlink_to("a.png")
    assert list(assign_names(tmp_path, ["a.png"], ["in", "in/../in/a.png"])) == ["a.png", "link.png"]


def test_plan_jobs_reports_pipe_and_unknown_suffix(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    (tmp_path / "layers.psd").touch()
    with open_output_directory(tmp_path / "out") as directory:
        plan = plan_jobs([tmp_path], directory, False, has_crops=True)
    assert [path.name for path, _ in plan.failures] == ["pipe.png"]
    assert plan.ignored_paths == [tmp_path / "layers.psd"] and not plan.jobs


FILE_NAMES = st.sets(
    st.tuples(st.sampled_from(["a", "A", "a-2", "a.bmp", "a.png"]), st.sampled_from([".png", ".bmp", ".jpg"])).map(
        "".join
    )
)


@given(FILE_NAMES, FILE_NAMES, st.booleans())
def test_plan_jobs_gives_distinct_names_that_added_files_never_change(first_names, added_names, ignores_case):
    with tempfile.TemporaryDirectory() as directory:
        first = assign_names(Path(directory), first_names, ignores_case=ignores_case)
        second = assign_names(Path(directory), added_names, ignores_case=ignores_case)
    assert first.items() <= second.items() and second.keys() == first_names | added_names
    for names in zip(*second.values(), strict=True):
        assert len({name.casefold() if ignores_case else name for name in names}) == len(names)
