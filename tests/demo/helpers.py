import os
import runpy
import shutil
import signal
import time
from contextlib import contextmanager

import av
import gradio as gr
import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def launch_chromium(camera_image, directory):
    """Yields a headless browser whose webcam shows `camera_image`, through a file in `directory`."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    camera_path = directory / "camera.y4m"
    with av.open(str(camera_path), "w") as container:
        stream = container.add_stream("rawvideo", 10, width=camera_image.width, height=camera_image.height)
        container.mux(stream.encode(av.VideoFrame.from_image(camera_image)))
    flags = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-video-capture={camera_path}",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags)


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


def wait_until(predicate, timeout_seconds=30, sleep=time.sleep):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, f"The condition was not met within {timeout_seconds} seconds."
        sleep(0.05)


def run_app(app_path, environment, url_connection):
    """Runs in a child process: serves `app_path` as `python app.py` does, and sends its URL to `url_connection`."""
    os.environ.update(environment)
    # A test runner in the background ignores SIGINT, and its children inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    block_thread = gr.Blocks.block_thread

    def send_url_and_block(page):
        url_connection.send(page.local_url)
        block_thread(page)

    gr.Blocks.block_thread = send_url_and_block
    runpy.run_path(str(app_path), run_name="__main__")
