"""An output directory in which only unmodified outputs of earlier runs are ever replaced or deleted."""

import json
import os
import shutil
import threading
import unicodedata
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import BaseFileLock, FileLock

from ..errors import FDNNError
from ..io.files import compute_sha256

MANIFEST_NAME = ".fdnn-outputs.jsonl"

StageFunction = Callable[[str], Path]  # maps a file's name to the temporary path, with the same suffix, to write it to


@dataclass(frozen=True)
class Record:
    """One line of the manifest: the files that one job wrote. Names are POSIX paths relative to the directory."""

    input_id: str = ""
    output_name: str = ""  # the main output
    group: str = ""  # the name that the other files derive from, such as face crops
    fingerprint: str = ""  # a digest of everything that determines the files' content
    digests: dict[str, str] = field(default_factory=dict)  # SHA-256, by name


class OutputDirectory:
    """Writes files atomically, and records the name and SHA-256 of each in a manifest.

    A name does not prove that fdnn wrote a file, so a file counts as an output only while its content has a recorded
    digest. The manifest is append-only, and a record precedes the renames that publish its files. An interruption
    or a concurrent run can therefore leave a record without a file, which is harmless, but never the reverse.
    Methods are thread-safe.
    """

    def __init__(self, path: Path, staging_directory: Path, overwrite: bool) -> None:
        self.path, self.staging_directory, self.overwrite = path, staging_directory, overwrite
        self._ignores_case = staging_directory.with_name(staging_directory.name.upper()).exists()
        self._input_file_ids: set[tuple[int, int] | None] = set()
        self._written_names: set[str] = set()
        self._records_by_input: dict[str, Record] = {}
        self._records_by_name: defaultdict[str, list[Record]] = defaultdict(list)
        self._records_by_group: defaultdict[str, list[Record]] = defaultdict(list)
        self._lock = threading.Lock()
        with suppress(FileNotFoundError), (path / MANIFEST_NAME).open("rb") as manifest:
            for line in manifest:
                with suppress(ValueError, TypeError):  # a truncated record: its files are treated as the user's
                    self._index_record(Record(**json.loads(line)))

    def normalize_name(self, name: str) -> str:
        """Returns a value that is equal for two names if this directory's file system treats them as one."""
        return unicodedata.normalize("NFC", name).casefold() if self._ignores_case else name

    def protect_inputs(self, paths: Iterable[Path]) -> None:
        """Prevents replacing or deleting `paths`, even where they are outputs of an earlier run."""
        self._input_file_ids.update(filter(None, map(_get_file_id, paths)))

    def is_input(self, name: str) -> bool:
        return _get_file_id(self.path / name) in self._input_file_ids

    def get_latest_record(self, input_id: str) -> Record | None:
        return self._records_by_input.get(input_id)

    def is_up_to_date(self, record: Record) -> bool:
        """Whether an earlier job with the same main output and fingerprint has left all of its files unmodified."""
        return any(
            (earlier.output_name, earlier.fingerprint) == (record.output_name, record.fingerprint)
            and all(self._compute_digest(name) == digest for name, digest in earlier.digests.items())
            for earlier in self._records_by_name.get(record.output_name, ())
        )

    def check_writable(self, name: str, fingerprint: str) -> None:
        """Raises FDNNError if the file exists and a job with this fingerprint must not replace it."""
        if not os.path.lexists(path := self.path / name):
            return
        if self.is_input(name):
            raise FDNNError(f"The output {path} is also an input. Name another directory with -o.")
        if self.normalize_name(name) in self._written_names:
            raise FDNNError(f"{path} is also an output of another input. Rename one of the two inputs.")
        digest = self._compute_digest(name)
        records = [record for record in self._records_by_name.get(name, ()) if record.digests[name] == digest]
        if not records:
            raise FDNNError(
                f"{path} already exists and is not recorded as an unmodified fdnn output, so even --overwrite "
                "keeps it. Move or delete it, or name another directory with -o."
            )
        if not self.overwrite and not (fingerprint and fingerprint in (record.fingerprint for record in records)):
            origin = ", from another input, model or options" if fingerprint else ""
            raise FDNNError(f"{path} already exists{origin}. Add --overwrite, or name another directory with -o.")

    @contextmanager
    def write_files(self, record: Record) -> Iterator[StageFunction]:
        """Publishes the staged files together if the block succeeds.

        With `overwrite`, it then deletes the other files of `record.group`, such as the crop of a face that is no
        longer selected, apart from main outputs.
        """
        temporary_paths: dict[str, Path] = {}

        def stage_file(name: str) -> Path:
            return temporary_paths.setdefault(name, self.staging_directory / f"{uuid.uuid4().hex}{Path(name).suffix}")

        try:
            yield stage_file
            record = replace(record, digests={name: compute_sha256(path) for name, path in temporary_paths.items()})
            with self._lock:
                for name in temporary_paths:
                    self.check_writable(name, record.fingerprint)
                    (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                self._append_record(record)
                for name in sorted(temporary_paths, key=lambda name: name == record.output_name):  # main output last
                    shutil.move(temporary_paths[name], self.path / name)
                    self._written_names.add(self.normalize_name(name))
                if self.overwrite and record.group:
                    self._delete_stale_files(record.group)
        except OSError as error:
            raise _make_write_error(self.path, error) from error
        finally:
            for temporary_path in temporary_paths.values():
                temporary_path.unlink(missing_ok=True)

    def _compute_digest(self, name: str) -> str | None:
        path = self.path / name
        return compute_sha256(path) if os.path.isfile(path) and not path.is_symlink() else None

    def _delete_stale_files(self, group: str) -> None:
        for record in self._records_by_group[group]:
            for name, digest in record.digests.items():
                is_kept = name == record.output_name or self.normalize_name(name) in self._written_names
                if not is_kept and not self.is_input(name) and self._compute_digest(name) == digest:
                    (self.path / name).unlink(missing_ok=True)

    def _index_record(self, record: Record) -> None:
        for name in (record.output_name, record.group, *record.digests):
            if Path(name).anchor or ".." in Path(name).parts:
                raise ValueError(f"{name} is outside the output directory")
        self._records_by_input[record.input_id] = record
        self._records_by_group[record.group].append(record)
        for name in record.digests:
            self._records_by_name[name].append(record)

    def _append_record(self, record: Record) -> None:
        if record != self.get_latest_record(record.input_id):
            # Each record starts with a newline, so that it never continues a truncated one.
            with (self.path / MANIFEST_NAME).open("a", encoding="ascii") as manifest:
                manifest.write(f"\n{json.dumps(asdict(record))}")
            self._index_record(record)


@contextmanager
def open_output_directory(path: Path, overwrite: bool = False) -> Iterator[OutputDirectory]:
    """Gives this run a hidden staging directory in `path`, and deletes those that killed runs left there.

    A run holds a lock for its staging directory, which the operating system releases when the process exits. Several
    runs can therefore share `path`.
    """
    if path.exists() and not path.is_dir():
        raise FDNNError(f"The output directory {path} is a file. Name another with -o.")
    is_new, lock_path = not path.exists(), path / f".fdnn-{uuid.uuid4().hex}.lock"
    try:
        path.mkdir(parents=True, exist_ok=True)
        for other_lock_path in path.glob(f".fdnn-{32 * '[0-9a-f]'}.lock"):
            with suppress(OSError):  # includes filelock's Timeout: that run is still active
                _delete_staging_directory(FileLock(other_lock_path, blocking=False))
        (lock := FileLock(lock_path)).acquire()
        (staging_directory := lock_path.with_suffix(".partial")).mkdir()
    except OSError as error:
        raise _make_write_error(path, error) from error
    try:
        yield OutputDirectory(path, staging_directory, overwrite)
    finally:
        lock.release()
        _delete_staging_directory(lock)
        if is_new:
            with suppress(OSError):  # it has outputs
                path.rmdir()


def _delete_staging_directory(lock: BaseFileLock) -> None:
    lock_path = Path(lock.lock_file)
    with lock:
        shutil.rmtree(lock_path.with_suffix(".partial"), ignore_errors=True)
    lock_path.unlink(missing_ok=True)


def _get_file_id(path: Path) -> tuple[int, int] | None:
    """Returns the device and the inode, which identify a file under any of its names."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _make_write_error(directory: Path, error: OSError) -> FDNNError:
    return FDNNError(f"Cannot write to {directory}: {error.strerror or error}. Name another directory with -o.")
