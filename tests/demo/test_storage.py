import multiprocessing
import os
import signal
import stat
import time
from pathlib import Path

import pytest
from gradio_client import Client, handle_file

from fdnn import FDNNError
from fdnn.demo.storage import CLEANUP_INTERVAL_SECONDS, FILE_TTL_SECONDS, TemporaryImageStore
from tests.demo.helpers import list_files, run_app, wait_until
from tests.helpers import PAINTING, ROOT, make_blank_image


@pytest.fixture
def parent_directory(tmp_path, monkeypatch):
    (directory := tmp_path / "gradio").mkdir()
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(directory))
    return directory


def test_default_lifetime_is_below_five_minutes():
    assert FILE_TTL_SECONDS + CLEANUP_INTERVAL_SECONDS < 300


def test_delete_expired_files_deletes_untracked_files_by_age(parent_directory):
    with TemporaryImageStore() as store:
        recent_path = Path(store.write_image(make_blank_image(), "a.png"))
        (expired_path := store.directory / "upload" / "b.png").parent.mkdir()
        expired_path.write_bytes(recent_path.read_bytes())
        for path in (expired_path, expired_path.parent):
            os.utime(path, (0, time.time() - FILE_TTL_SECONDS - 1))
        store.delete_expired_files()
        assert list(store.directory.iterdir()) == [recent_path]
        with pytest.raises(FDNNError, match="expired"):
            store.read_image({"path": str(expired_path)})


def test_cleanup_thread_survives_errors(parent_directory, monkeypatch):
    errors, unlink = [RuntimeError("unexpected"), PermissionError("locked")], Path.unlink

    def failing_unlink(path, missing_ok=False):
        if errors:
            raise errors.pop()
        unlink(path, missing_ok)

    with TemporaryImageStore(ttl_seconds=0, cleanup_interval_seconds=0.01) as store:
        monkeypatch.setattr(Path, "unlink", failing_unlink)
        store.write_image(make_blank_image(), "a.png")
        wait_until(lambda: not list_files(store.directory))
    assert not errors


def test_store_is_private_and_deletes_only_its_own_files(parent_directory):
    (user_path := parent_directory / "fdnn-demo-notes" / "a.png").parent.mkdir()
    make_blank_image().save(user_path)
    with TemporaryImageStore(ttl_seconds=0) as store:
        assert stat.S_IMODE(store.directory.parent.stat().st_mode) == 0o700
        with pytest.raises(FDNNError):
            store.read_image({"path": str(user_path)})
        store.delete_expired_files()
        store.write_image(make_blank_image(), "a.png")
    with pytest.raises(FDNNError, match="shutting down"):
        store.write_image(make_blank_image(), "a.png")
    assert sorted(parent_directory.rglob("*")) == [user_path.parent, user_path]
    assert os.environ["GRADIO_TEMP_DIR"] == str(parent_directory)


@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_app_deletes_images_at_exit_or_next_start(parent_directory, tmp_path, signal_name):
    context = multiprocessing.get_context("forkserver")  # it imports the demo once for all three servers
    context.set_forkserver_preload(["fdnn.demo"])
    receiver, sender = context.Pipe(duplex=False)
    # A client's connection stays open until its next heartbeat, which delays the exit by 5 seconds. One case covers it.
    heartbeat_seconds = "15" if signal_name == "SIGTERM" else "0.1"
    environment = {"GRADIO_TEMP_DIR": str(parent_directory), "GRADIO_HEARTBEAT_INTERVAL": heartbeat_seconds}
    server = context.Process(target=run_app, args=(ROOT / "app.py", environment, sender))
    server.start()
    sender.close()  # `recv` then raises EOFError if the server fails to start
    try:
        client = Client(receiver.recv(), verbose=False, download_files=tmp_path / "downloads")
        client.predict(handle_file(PAINTING), variant="fast", api_name="/destylize")
        client.close()
        with TemporaryImageStore():  # a second server's start leaves the running one's files
            assert sorted(path.suffix for path in parent_directory.rglob("*.*g")) == [".jpg", ".png", ".png"]
        os.kill(server.pid, signal.Signals[signal_name])
        server.join(60)
        assert server.exitcode == (-signal.SIGKILL if signal_name == "SIGKILL" else 0)
    finally:
        server.kill()
    if signal_name == "SIGKILL":
        assert list_files(parent_directory)
        with TemporaryImageStore():
            assert not list(parent_directory.rglob("*.*g"))
    assert not list_files(parent_directory) and not list(parent_directory.glob("fdnn-demo-*"))
