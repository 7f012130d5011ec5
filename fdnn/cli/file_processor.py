"""Batch processing of files: parallel execution, resumption, and a report of every failure."""

import hashlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from ..errors import FDNNError
from ..io.files import compute_sha256
from ..io.images import Page, encode_image, encode_pages
from ..parallel import divide_torch_threads, map_parallel
from ..version import __version__
from .jobs import Job, Plan
from .output_directory import OutputDirectory, Record, StageFunction

QUEUE_LENGTH = 1024  # jobs that may finish behind a slow one
WRITTEN, UP_TO_DATE, FAILED = "written", "already up to date", "failed"

ProcessFunction = Callable[[Job, StageFunction], None]


def run_jobs(
    plan: Plan, directory: OutputDirectory, process_job: ProcessFunction, describe_settings: Callable[[Job], str]
) -> int:
    """Calls `process_job` on each job that is not up to date, reports each failure, and returns the exit status.

    `describe_settings` returns text that differs whenever the same input would give another output.
    """

    def run_job(job: Job) -> str:
        try:
            origin = f"{__version__}\0{compute_sha256(job.input_path)}\0{job.group}\0{describe_settings(job)}"
            record = Record(job.input_id, job.output_name, job.group, hashlib.sha256(os.fsencode(origin)).hexdigest())
            if not directory.overwrite and directory.is_up_to_date(record):
                return UP_TO_DATE
            directory.check_writable(job.output_name, record.fingerprint)
            with directory.write_files(record) as stage_file:
                process_job(job, stage_file)
        except Exception as error:  # even a lack of memory for one file must not stop the others
            is_expected = isinstance(error, FDNNError | OSError)
            print_notice(job.input_path, error if is_expected else f"Unexpected {error!r}")
            return FAILED
        return WRITTEN

    tqdm.set_lock(threading.RLock())  # its default lock starts a multiprocessing server
    for path, cause in plan.failures:
        print_notice(path, cause)
    if plan.ignored_paths:
        count, path = len(plan.ignored_paths), plan.ignored_paths[0]
        print_notice(path, f"Skipped, like every file without an image or video suffix ({count} in all).")
    with closing(_map_jobs(run_job, plan.jobs)) as statuses:
        counts = Counter(tqdm(statuses, total=len(plan.jobs), unit="file", disable=len(plan.jobs) < 2 or None))
    counts[FAILED] += len(plan.failures)
    other_counts = "".join(f", {counts[status]} {status}" for status in (UP_TO_DATE, FAILED) if counts[status])
    print(f"{counts[WRITTEN]} written to {directory.path}{other_counts}")
    return 1 if counts[FAILED] else 0


def write_page(page: Page, path: Path) -> None:
    encode_image(page.image, path, path.suffix, page.metadata)


def write_main_output(job: Job, pages: Iterable[Page], stage_file: StageFunction) -> None:
    if job.has_pages:
        encode_pages(pages, stage_file(job.output_name))
    else:
        (page,) = pages
        write_page(page, stage_file(job.output_name))


def print_notice(path: Path, message: object) -> None:
    tqdm.write(f"{path}: {message}", file=sys.stderr)


def _map_jobs(run_job: Callable[[Job], str], jobs: Sequence[Job]) -> Generator[str]:
    """One image per core is faster than all cores on one, because decoding and encoding are single-threaded.

    Videos follow in this thread, where Ctrl-C can interrupt them. Each has workers of its own.
    """
    image_jobs = [job for job in jobs if not job.is_video]
    if len(image_jobs) < 2:
        yield from map(run_job, image_jobs)
    else:
        with divide_torch_threads() as worker_count:
            # One more worker keeps the cores busy while another waits for the GIL or the disk.
            yield from map_parallel(run_job, image_jobs, worker_count + (worker_count > 1), QUEUE_LENGTH)
    yield from (run_job(job) for job in jobs if job.is_video)
