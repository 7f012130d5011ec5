"""Users' images on disk: one private directory, deleted by age and at exit."""

import base64
import binascii
import io
import logging
import os
import re
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout
from PIL import Image

from ..errors import FDNNError
from ..io.images import EXAMPLES_DIRECTORY, encode_image, read_pages
from ..io.metadata import Metadata

MAX_FILE_BYTES = 30 * 2**20
# Their sum must stay below the five minutes that the page promises.
FILE_TTL_SECONDS = 240
CLEANUP_INTERVAL_SECONDS = 30
STORE_NAME_PATTERN = re.compile(r"fdnn-demo-[0-9a-f]{32}")
GRADIO_DIRECTORY_VARIABLE = "GRADIO_TEMP_DIR"

type ImagePayload = dict[str, Any] | None

logger = logging.getLogger(__name__)


class TemporaryImageStore:
    """A context manager that owns the directory holding Gradio's uploads and the demo's results.

    Files expire by their modification time, so deletion does not depend on Gradio's bookkeeping. The directory is
    deleted on exit; that of a killed process is deleted when the next store opens. Gradio takes its directory from
    the environment, so a process has one open store at a time, and builds its page inside it.
    """

    def __init__(
        self, ttl_seconds: float = FILE_TTL_SECONDS, cleanup_interval_seconds: float = CLEANUP_INTERVAL_SECONDS
    ) -> None:
        self.ttl_seconds, self.cleanup_interval_seconds = ttl_seconds, cleanup_interval_seconds
        self._previous_setting = os.environ.get(GRADIO_DIRECTORY_VARIABLE)
        parent_directory = Path(self._previous_setting or tempfile.gettempdir()).resolve()
        self._root = parent_directory / f"fdnn-demo-{secrets.token_hex(16)}"
        self.directory = self._root / "files"  # Gradio serves all of it, so the lock file lies outside
        self._directory_lock = _make_directory_lock(self._root)
        self._write_lock = threading.Lock()
        self._closed = threading.Event()
        self._cleanup_thread = threading.Thread(target=self._run_cleanup_loop, name="fdnn-cleanup", daemon=True)

    def __enter__(self) -> Self:
        _delete_abandoned_stores(self._root.parent)
        self._root.mkdir(mode=0o700, parents=True)
        self._directory_lock.acquire()
        self.directory.mkdir()
        os.environ[GRADIO_DIRECTORY_VARIABLE] = str(self.directory)
        self._cleanup_thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._write_lock:
            self._closed.set()
        shutil.rmtree(self.directory, ignore_errors=True)
        self._cleanup_thread.join()
        self._directory_lock.release()
        shutil.rmtree(self._root, ignore_errors=True)
        if self._previous_setting is None:
            os.environ.pop(GRADIO_DIRECTORY_VARIABLE, None)
        else:
            os.environ[GRADIO_DIRECTORY_VARIABLE] = self._previous_setting

    def read_image(self, payload: ImagePayload) -> tuple[Image.Image, Metadata]:
        """Decodes the first page or frame in the raw payload of an event with `preprocess=False`.

        Gradio's own decoding raises on corrupt files before any handler runs, and exposes colors under transparency.
        """
        url, path = ((payload or {}).get(key) or "" for key in ("url", "path"))
        if url.startswith("data:"):
            try:
                content = base64.b64decode(url.partition(",")[2])
            except (binascii.Error, ValueError):
                content = b""
        elif path:
            content = self._read_upload(Path(path).resolve())
        else:
            raise FDNNError("Add an image first: upload one, paste one, or take a webcam shot.")
        if len(content) > MAX_FILE_BYTES:
            raise FDNNError(f"The file exceeds {MAX_FILE_BYTES >> 20} MB. Save it at a smaller size.")
        page = next(read_pages(io.BytesIO(content)))
        return page.image, page.metadata

    def write_image(self, image: Image.Image, name: str, metadata: Metadata | None = None) -> str:
        """Saves `image` under `name` plus a random token, so that no other user can guess or share its path."""
        path = self.directory / f"{Path(name).stem}-{secrets.token_hex(16)}{Path(name).suffix}"
        encode_image(image, buffer := io.BytesIO(), path.suffix, metadata)
        with self._write_lock:  # a request that outlives the store must not leave a file
            if self._closed.is_set():
                raise FDNNError("The server is shutting down. Try again later.")
            self.directory.mkdir(parents=True, exist_ok=True)
            path.write_bytes(buffer.getbuffer())
        return str(path)

    def delete_expired_files(self) -> None:
        """Deletes files, and then empty directories, that are older than the TTL. An error skips only its path."""
        expiry_time = time.time() - self.ttl_seconds
        for directory, _, file_names in self.directory.walk(top_down=False):
            is_directory_expired = _is_older_than(directory, expiry_time)  # before deletions update its time
            for path in (directory / name for name in file_names):
                if _is_older_than(path, expiry_time):
                    try:
                        path.unlink(missing_ok=True)
                    except OSError as error:
                        logger.warning("Cannot delete the expired file %s: %s", path, error)
            if is_directory_expired and directory != self.directory:
                with suppress(OSError):  # it is not empty
                    directory.rmdir()

    def _read_upload(self, path: Path) -> bytes:
        if path.is_relative_to(self.directory) or path.is_relative_to(EXAMPLES_DIRECTORY.resolve()):
            with suppress(OSError), path.open("rb") as file:
                return file.read(MAX_FILE_BYTES + 1)
        raise FDNNError("That upload has expired: images are deleted after a few minutes. Add it again.")

    def _run_cleanup_loop(self) -> None:
        while not self._closed.wait(self.cleanup_interval_seconds):
            try:
                self.delete_expired_files()
            except Exception:
                logger.exception("Cleanup failed; it runs again in %s seconds", self.cleanup_interval_seconds)


def encode_data_url(image: Image.Image, metadata: Metadata | None = None) -> str:
    """Returns an RGB image as a JPEG `data:` URL, which reaches the browser without being written to disk."""
    encode_image(image, buffer := io.BytesIO(), ".jpg", metadata)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getbuffer()).decode()}"


def _is_older_than(path: Path, timestamp: float) -> bool:
    try:
        return path.lstat().st_mtime < timestamp
    except FileNotFoundError:
        return False


def _make_directory_lock(store_root: Path) -> FileLock:
    return FileLock(store_root / "lock", thread_local=False)


def _delete_abandoned_stores(parent_directory: Path) -> None:
    """A running server holds its store's lock, and the operating system releases that of a killed one."""
    for store_root in parent_directory.glob("fdnn-demo-*"):
        if STORE_NAME_PATTERN.fullmatch(store_root.name) and not store_root.is_symlink():
            with suppress(Timeout, OSError):  # in use, or another user's
                _make_directory_lock(store_root).acquire(blocking=False).lock.release()
                shutil.rmtree(store_root)
