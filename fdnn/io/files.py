"""Atomic writes, checksums, directory locks and path redaction."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..errors import FDNNError


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yields a hidden temporary path, and renames it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary_path
        os.replace(temporary_path, path)
    finally:
        temporary_path.unlink(missing_ok=True)


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def redact_local_path(source: str | Path) -> str:
    """Returns a name that a config or card may record: a Hub id unchanged, or the last component of a local path."""
    path = Path(source)
    return path.resolve().name if path.exists() or path.is_absolute() else str(source)


@contextmanager
def lock_directory(directory: Path, enabled: bool = True) -> Iterator[None]:
    """Locks `directory` against other runs, and deletes temporary files that an interrupted `atomic_write` left.

    The operating system releases the lock when the process exits. With `enabled=False` this does nothing.
    """
    if not enabled:
        yield
        return
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise FDNNError(f"Another run is using {directory}. Wait for it, or choose another directory.") from None
    except OSError as error:
        raise FDNNError(f"Cannot write to {directory}: {error.strerror}. Choose another directory.") from error
    with lock:
        for temporary_path in directory.rglob(f".{32 * '[0-9a-f]'}.partial"):
            temporary_path.unlink()
        yield
