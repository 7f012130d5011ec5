"""The input files of a run, and the names of their outputs, which mirror the input directories."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path
from posixpath import splitext

from ..errors import FDNNError
from ..io.formats import IMAGE_SUFFIXES, open_image_file
from .output_directory import OutputDirectory

VIDEO_SUFFIXES = frozenset(".mp4 .m4v .mov .mkv .webm .avi .mts .m2ts .ts .mpg .mpeg .3gp .flv .wmv .mxf .ogv".split())


@dataclass(frozen=True)
class Job:
    """One input file. Names are POSIX paths relative to the output directory."""

    input_path: Path
    input_id: str  # identifies the input between runs, without revealing its path
    output_name: str
    is_video: bool  # or an animation
    group: str = ""  # the start of the names of its face crops, if it has any

    @property
    def has_pages(self) -> bool:
        return self.output_name.endswith(".tif")


@dataclass
class Plan:
    jobs: list[Job] = field(default_factory=list)
    failures: list[tuple[Path, str]] = field(default_factory=list)  # with the cause
    ignored_paths: list[Path] = field(default_factory=list)  # in an input directory, but without a known suffix


def plan_jobs(input_paths: Sequence[Path], directory: OutputDirectory, lossless: bool, has_crops: bool) -> Plan:
    """Lists the files in `input_paths`, and gives each an output name that no other has."""
    plan, output_path = Plan(), directory.path.resolve()
    input_files: dict[Path, tuple[Path, str]] = {}
    for input_path in input_paths:
        for path, name in _list_input_files(input_path, output_path, plan):
            # A file that is named twice is processed once. A symbolic link is an input of its own.
            input_files.setdefault(Path(os.path.realpath(path.parent), path.name), (path, name))
    directory.protect_inputs(input_files)
    plan.ignored_paths = sorted(set(plan.ignored_paths) - set(input_paths))

    jobs = []
    for absolute_path, (path, name) in input_files.items():
        try:
            suffix, is_video = _select_output_format(path, lossless)
        except FDNNError as error:
            plan.failures.append((path, str(error)))
            continue
        output_name = splitext(name)[0] + suffix
        # A relative path stays the same when the inputs and the outputs move together.
        is_same_drive = absolute_path.anchor == output_path.anchor
        location = os.path.relpath(absolute_path, output_path) if is_same_drive else absolute_path
        input_id = hashlib.sha256(os.fsencode(f"{location}\0{output_name}")).hexdigest()[:32]
        jobs.append(Job(path, input_id, output_name, is_video))
    plan.jobs = _resolve_collisions(jobs, directory, has_crops)
    return plan


def _list_input_files(input_path: Path, output_path: Path, plan: Plan) -> Iterator[tuple[Path, str]]:
    """Yields each file with its name relative to `input_path`, and adds what it skips to `plan`."""
    if not os.path.isdir(input_path):
        yield input_path, input_path.name
        return
    if input_path.resolve() == output_path:
        raise FDNNError(f"{input_path} is both the input and the output directory. Name another with -o.")
    is_empty = True
    for directory, subdirectory_names, file_names in input_path.walk(
        on_error=lambda error: plan.failures.append((Path(error.filename), str(error.strerror)))
    ):
        subdirectory_names[:] = sorted(
            name for name in subdirectory_names if name[0] != "." and (directory / name).resolve() != output_path
        )
        for path in (directory / name for name in sorted(file_names) if name[0] != "."):
            if (suffix := path.suffix.lower()) in IMAGE_SUFFIXES or suffix in VIDEO_SUFFIXES:
                is_empty = False
                yield path, path.relative_to(input_path).as_posix()
            else:
                plan.ignored_paths.append(path)
    if is_empty:
        plan.failures.append((input_path, "This directory contains no images or videos. Check the path."))


def _select_output_format(path: Path, lossless: bool) -> tuple[str, bool]:
    """Returns the output's suffix, and whether it is a video or an animation."""
    if os.path.exists(path) and not os.path.isfile(path):
        raise FDNNError("This is not a regular file. Save a pipe's content to a file first.")
    if (suffix := path.suffix.lower()) in VIDEO_SUFFIXES and os.path.exists(path):
        return suffix if suffix in (".mp4", ".m4v", ".mov") else ".mkv", True  # Matroska accepts any audio codec
    with open_image_file(path) as file:
        if file.is_animated:
            return f".{file.format.lower()}", True
        if len(file.pages) > 1:
            return ".tif", False
        return ".jpg" if file.format == "JPEG" and not lossless else ".png", False


def _resolve_collisions(jobs: Sequence[Job], directory: OutputDirectory, has_crops: bool) -> list[Job]:
    """An input keeps the names that an earlier run gave it. Otherwise a.png has priority over a.bmp and a.jpg."""
    ranked = sorted(jobs, key=lambda job: (splitext(job.output_name)[1] != job.input_path.suffix, job.input_path))
    records = {job: record for job in ranked if (record := directory.get_latest_record(job.input_id))}

    def list_output_names(job: Job) -> tuple[list[str], str, str]:
        stem, suffix = splitext(job.output_name)
        has_other_suffix = job.input_path.suffix.lower() not in (suffix, "")
        return [job.output_name, *([stem + job.input_path.suffix + suffix] if has_other_suffix else [])], stem, suffix

    def list_group_names(job: Job) -> tuple[list[str], str, str]:
        stem = splitext(names[job])[0]
        return [stem, names[job]], stem, ""

    names = _assign_names(
        {job: list_output_names(job) for job in ranked},
        {job: record.output_name for job, record in records.items()},
        directory.normalize_name,
        directory.is_input,
    )
    groups = _assign_names(
        {job: list_group_names(job) for job in ranked if has_crops and not job.is_video},
        {job: record.group for job, record in records.items()},
        directory.normalize_name,
    )
    return [replace(job, output_name=names[job], group=groups.get(job, "")) for job in jobs]


def _assign_names(
    candidates: Mapping[Job, tuple[list[str], str, str]],
    recorded_names: Mapping[Job, str],
    normalize_name: Callable[[str], str],
    is_reserved: Callable[[str], bool] = lambda name: False,
) -> dict[Job, str]:
    """Each job has names in order of preference, and the stem and suffix of a numbered name as a last resort."""
    names: dict[Job, str] = {}
    used_names: set[str] = set()
    numbers: defaultdict[str, Iterator[int]] = defaultdict(lambda: count(2))  # shared, so that numbering is linear

    def claim_name(job: Job, name: str) -> bool:
        if job not in names and normalize_name(name) not in used_names:
            names[job] = name
            used_names.add(normalize_name(name))
        return job in names

    for job in candidates:
        if recorded_names.get(job):
            claim_name(job, recorded_names[job])
    for job, (preferred_names, _, _) in candidates.items():  # first, so that no alternative takes an input's own name
        if not is_reserved(preferred_names[0]):
            claim_name(job, preferred_names[0])
    for job, (preferred_names, stem, suffix) in candidates.items():
        if job not in names:
            for name in chain(preferred_names, (f"{stem}-{number}{suffix}" for number in numbers[stem + suffix])):
                if not is_reserved(name) and claim_name(job, name):
                    break
    return names
