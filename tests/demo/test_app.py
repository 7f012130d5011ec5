"""The demo, served on loopback: through its API, and in headless Chromium."""

import base64
import http.client
import io
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from gradio_client import Client, handle_file
from gradio_client.exceptions import AppError
from PIL import Image, ImageColor
from playwright.sync_api import expect

from fdnn.demo.app import build_page, launch_page
from fdnn.demo.service import DemoService
from fdnn.demo.storage import MAX_FILE_BYTES, TemporaryImageStore
from fdnn.face.detection import make_detections_from_eyes
from fdnn.io.images import load_image, read_metadata
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE
from tests.demo.helpers import launch_chromium, list_files, wait_until
from tests.helpers import (
    concatenate_horizontally,
    encode_to_bytes,
    make_blank_image,
    mean_absolute_error,
)

PHONE_VIEWPORT = {"width": 390, "height": 720}
LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def store():
    with TemporaryImageStore(cleanup_interval_seconds=0.05) as store:
        yield store


@pytest.fixture(scope="module")
def demo_server(model, store):
    launch_page(page := build_page(DemoService(model), store), prevent_thread_lock=True, quiet=True)
    yield page
    page.close()


@pytest.fixture(scope="module")
def client(demo_server, tmp_path_factory):
    client = Client(demo_server.local_url, verbose=False, download_files=tmp_path_factory.mktemp("downloads"))
    yield client
    client.close()


@pytest.fixture
def model_calls(monkeypatch):
    """The variant and the options of each request that the server has completed."""
    calls, run_model = [], DemoService.run_model

    def record_call(service, function, variant, *args, **options):
        result = run_model(service, function, variant, *args, **options)
        calls.append(options | {"variant": variant})
        return result

    monkeypatch.setattr(DemoService, "run_model", record_call)
    return calls


def call_endpoint(client, path, content, **options):
    path.write_bytes(content)
    return client.predict(handle_file(path), api_name="/destylize", **options)


def test_server_defaults_are_private(demo_server, client):
    assert demo_server.local_url.startswith("http://127.0.0.1:") and not demo_server.analytics_enabled
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/destylize"]


@pytest.mark.parametrize(("image_format", "transparent"), [("PNG", 0), ("HEIF", 0), ("GIF", 0), ("PNG", 1)])
def test_endpoint_matches_library(model, client, portrait, tmp_path, image_format, transparent):
    if transparent:
        portrait = portrait.convert("RGBA")
        portrait.paste((255, 0, 0, 0), (0, 0, 90, 256))
    content = encode_to_bytes(portrait, image_format)
    image_path, faces, detections = call_endpoint(client, tmp_path / f"a.{image_format.lower()}", content)
    assert Image.open(image_path).format == "PNG" and len(faces) == len(detections) == 1
    assert mean_absolute_error(Image.open(image_path), model.destylize(io.BytesIO(content)).image) < 0.01


def test_endpoint_forwards_options(client, portrait, tmp_path, model_calls):
    content = encode_to_bytes(concatenate_horizontally(portrait, portrait))
    options = {"face_size": 256, "seed": 3, "face_indices": [1], "force": True}
    options |= {"skin_color": "#8d5524", "hair_color": "black", "eye_color": "blue"}
    _, (face,), _ = call_endpoint(client, tmp_path / "a.png", content, variant="fast", **options)
    assert Image.open(face["image"]).size == (256, 256)
    assert model_calls[0].items() >= (options | {"variant": "fast"}).items()
    with pytest.raises(AppError, match="variant must be quality or fast"):
        call_endpoint(client, tmp_path / "a.png", content, variant="best")


@pytest.mark.parametrize(("force", "expected_source_type"), [(False, None), (True, COMPOSITE_SOURCE_TYPE)])
def test_endpoint_labels_only_restored_content(client, photo, tmp_path, force, expected_source_type):
    content = encode_to_bytes(photo, dpi=(254, 254))
    image_path, (face,), (detection,) = call_endpoint(client, tmp_path / "a.png", content, variant="fast", force=force)
    assert detection["is_photo"]
    for metadata in map(read_metadata, (image_path, face["image"])):
        assert (metadata.source_type, metadata.dpi) == (expected_source_type, (254, 254))


def test_endpoint_explains_invalid_requests(client, tmp_path):
    path, faceless_content = tmp_path / "a.png", encode_to_bytes(make_blank_image())
    for content, message in ((b"junk", "not an image"), (faceless_content, "No face found")):
        with pytest.raises(AppError, match=message):
            call_endpoint(client, path, content)
    with pytest.raises(AppError, match="Add an image"):
        client.predict(None, api_name="/destylize")
    with pytest.raises(AppError, match="&lt;b&gt;"):
        call_endpoint(client, path, faceless_content, strength="<b>")
    assert len(call_endpoint(client, path, faceless_content, eyes=[[80, 90], [120, 90]])[1]) == 1


def test_endpoint_accepts_data_urls_up_to_size_limit(demo_server, client, portrait):
    url = "data:image/png;base64," + base64.b64encode(encode_to_bytes(portrait)).decode()
    assert Image.open(client.predict({"url": url}, api_name="/destylize")[0]).size == portrait.size
    connection = http.client.HTTPConnection("127.0.0.1", demo_server.server_port, timeout=30)
    headers = {"Content-Length": str(2 * MAX_FILE_BYTES), "Content-Type": "application/json"}
    connection.request("POST", "/gradio_api/queue/join", headers=headers)
    assert connection.getresponse().status == 413


def test_endpoint_keeps_concurrent_results_separate(client, portrait, tmp_path):
    def get_result_width(width):
        content = encode_to_bytes(portrait.crop((0, 0, width, 256)))
        return Image.open(call_endpoint(client, tmp_path / f"{width}.png", content, variant="fast")[0]).width

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(get_result_width, range(275, 281))) == list(range(275, 281))


@pytest.fixture(scope="module")
def browser(photo, tmp_path_factory):
    with launch_chromium(photo.crop((64, 0, 384, 240)), tmp_path_factory.mktemp("camera")) as browser:
        yield browser


@pytest.fixture
def page(browser, demo_server):
    page = browser.new_page(viewport=PHONE_VIEWPORT)
    page.route(lambda url: not url.startswith(demo_server.local_url), lambda route: route.abort())
    page.goto(demo_server.local_url)
    yield page
    page.close()


def upload_portrait(page, content, name="a.png", selector="#portrait"):
    file = {"name": name, "mimeType": "image/png", "buffer": content}
    page.locator(f"{selector} input[type=file]").set_input_files(file)


def get_displayed_image(page, selector):
    expect(element := page.locator(selector).last).to_be_visible()
    return load_image(io.BytesIO(urllib.request.urlopen(element.get_attribute("src")).read()))


def open_webcam(page, tab_name, selector):
    page.get_by_role("tab", name=tab_name).click()
    page.locator(selector).get_by_text("Click to Access Webcam").click()
    page.wait_for_function(f"document.querySelector('{selector} video').readyState > 2")


def record_frame_requests(page):
    """Returns a list that grows by one with each frame that the browser sends."""
    frame_requests = []
    page.on("request", lambda request: "data:image" in (request.post_data or "") and frame_requests.append(request))
    return frame_requests


def start_live_stream(page):
    open_webcam(page, "Live", "#camera")
    page.locator("#camera").get_by_text("Record").click()


def wait_in_page(page, predicate):
    """Playwright dispatches events only while one of its own calls is running."""
    wait_until(predicate, sleep=lambda seconds: page.wait_for_timeout(1000 * seconds))


def download_image(page, selector):
    with page.expect_download() as download:
        page.locator(selector).click()
    return io.BytesIO(download.value.path().read_bytes())


@contextmanager
def expect_new_result(page):
    previous_url = (image := page.locator("#views .after").first).get_attribute("src")
    yield
    expect(image).not_to_have_attribute("src", previous_url)


def compute_contrast(*css_colors):
    """WCAG's ratio, of two `rgb()` colors."""
    channels = np.array([ImageColor.getrgb(color) for color in css_colors]) / 255
    luminances = np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ LUMINANCE_WEIGHTS
    return (luminances.max() + 0.05) / (luminances.min() + 0.05)


def test_restore_tab_fits_phone_and_downloads_library_result(model, page, portrait, store):
    upload_portrait(page, encode_to_bytes(portrait, "TIFF"), "<img src=x onerror=document.title=1>.tiff")
    for locator in (*map(page.locator, ("#stage", "#message", "#download")), page.get_by_label("slider for Strength")):
        expect(locator).to_be_in_viewport(ratio=1)
    assert page.title() == "FDNN" and page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
    assert all(
        image.evaluate("image => image.naturalWidth") for image in page.locator("#restore img:visible").all()[:4]
    )
    hint_color = page.get_by_text("0 is faithful").evaluate("hint => getComputedStyle(hint).color")
    assert compute_contrast(hint_color, "white") > 4.5

    with expect_new_result(page):
        page.get_by_label("number input for Strength").fill("0")
    download = download_image(page, "#download")
    assert mean_absolute_error(load_image(download), model.destylize(portrait, strength=0).image) < 0.01
    page.get_by_label("Face", exact=True).click()
    face, comparison = download_image(page, "#save-face"), download_image(page, "#share")
    assert (load_image(face).size, load_image(comparison).size) == ((512, 512), (1024, 512))
    assert {read_metadata(file).source_type for file in (download, face, comparison)} == {COMPOSITE_SOURCE_TYPE}

    for path in list_files(store.directory):
        path.unlink()
    page.locator("#download").click()
    expect(page.locator("#message[role=alert]")).to_contain_text("result has expired")
    page.get_by_role("button", name="Another version").click()
    expect(page.locator("#message[role=alert]")).to_contain_text("upload has expired")
    expect(page.get_by_text("Drop a painting")).to_be_visible()


def test_restore_tab_applies_options_and_edits_to_one_image(page, photo, portrait, model_calls):
    def click_and_get_options(locator):
        with expect_new_result(page):
            locator.click()
        return model_calls[-1].items()

    upload_portrait(page, encode_to_bytes(concatenate_horizontally(photo.crop((80, 0, 368, 256)), portrait)))
    expect(page.locator("#message")).to_contain_text("already looks like a photograph")
    page.get_by_role("button", name="More options").click()
    expected = {"variant": "fast", "face_size": None, "seed": 0, "skin_color": None}
    assert click_and_get_options(page.get_by_label("Fast")) >= expected.items()
    assert ("seed", 1) in click_and_get_options(page.get_by_role("button", name="Another version"))
    assert ("skin_color", "#8d5a3b") in click_and_get_options(page.locator("#skin_color").get_by_label("brown"))
    page.get_by_role("button", name="Restore anyway").click()
    expect(views := page.locator("#tabs button")).to_have_count(3)
    page.get_by_role("button", name="Edit faces").click()
    page.get_by_label("Restore face 1").click()
    expect(views.nth(1)).to_have_attribute("aria-label", "Face 2")

    assert ("skin_color", None) in click_and_get_options(page.locator("#paintings img[src*=goya]"))
    expect(views).to_have_count(2)
    expect(page.locator("#stage")).to_be_in_viewport(ratio=1)
    expect(page.locator("#skin_color [aria-current=true]")).to_have_text("Auto")


def test_restore_tab_explains_invalid_input_and_adds_face_at_zoomed_clicks(page):
    upload_portrait(page, b"junk")
    expect(message := page.locator("#message[role=alert]")).to_contain_text("not an image")
    upload_portrait(page, encode_to_bytes(image := make_blank_image((400, 300))))
    expect(message).to_contain_text("No face found")
    page.get_by_label("Zoom in").click()
    scale = (canvas := page.locator("#canvas")).bounding_box()["width"] / image.width
    assert scale * image.width > PHONE_VIEWPORT["width"]

    def click_eye(x, y):
        canvas.click(position={"x": x * scale, "y": y * scale})

    click_eye(30, 30)
    expect(markers := page.locator("#overlay i")).to_have_count(1)
    page.get_by_role("button", name="Undo").click()
    expect(markers).to_have_count(0)
    with expect_new_result(page):
        click_eye(220, 120)
        click_eye(180, 120)
    expect(markers).to_have_count(2)
    actual_box = page.get_by_label("Restore face 1").bounding_box()
    (expected,) = make_detections_from_eyes([(180, 120), (220, 120)], image.size)
    actual_corner = [(actual_box[axis] - canvas.bounding_box()[axis]) / scale for axis in "xy"]
    np.testing.assert_allclose(actual_corner, expected.box[:2], atol=3)
    page.get_by_role("button", name="Undo").click()
    expect(message).to_contain_text("No face found")


def test_round_trip_tab_recovers_color_from_webcam_shot(page):
    open_webcam(page, "Round trip", "#photo")
    page.locator("#photo").get_by_label("capture photo").click()
    redness = {}
    for name in ("original", "stylized", "recovered"):
        lips = np.asarray(get_displayed_image(page, f"#{name} img"), float)[356:400, 220:300]
        redness[name] = (lips[..., 0] - lips[..., 1]).mean()
    # The pencil style removes color, so red lips in the output show that the generator ran.
    assert redness["stylized"] < 25 < min(redness["original"], redness["recovered"])
    page.locator("#photo").get_by_label("Remove Image").click()
    page.locator("#photo").get_by_label("Upload file").click()
    upload_portrait(page, encode_to_bytes(make_blank_image()), selector="#photo")
    expect(page.locator("#round-trip-message [role=alert]")).to_contain_text("No face found")
    expect(page.locator("#round-trip-views")).to_be_hidden()


def test_images_expire_while_live_tab_streams(page, store, client, portrait, tmp_path, monkeypatch):
    upload_portrait(page, encode_to_bytes(portrait))
    result_url = page.locator("#views .after").first.get_attribute("src")
    stored_files = set(list_files(store.directory))
    frame_requests = record_frame_requests(page)
    start_live_stream(page)
    assert get_displayed_image(page, "#live img").size == (768, 256)
    wait_in_page(page, lambda: len(frame_requests) > 5)
    assert set(list_files(store.directory)) == stored_files  # live frames are never written

    for _ in range(2):  # the store's own thread runs the cleanup, every 50 ms
        call_endpoint(client, tmp_path / "a.png", encode_to_bytes(portrait))
        frame_count = len(frame_requests)
        with monkeypatch.context() as patch:
            patch.setattr(store, "ttl_seconds", 0.5)
            wait_in_page(page, lambda: not list_files(store.directory))
        wait_in_page(page, lambda frame_count=frame_count: len(frame_requests) > frame_count + 5)
    with pytest.raises(urllib.error.HTTPError, match=r"40[34]"):
        urllib.request.urlopen(result_url)
    page.get_by_role("tab", name="Restore").click()
    with expect_new_result(page):  # the examples do not expire
        page.locator("#paintings img[src*=goya]").click()


def test_leaving_live_tab_stops_camera(page, monkeypatch):
    def count_frames_after_selecting(tab_name):
        page.evaluate("window.cameraTrack = document.querySelector('#camera video').srcObject.getTracks()[0]")
        page.get_by_role("tab", name=tab_name).click()
        page.wait_for_function("window.cameraTrack.readyState === 'ended'")
        page.wait_for_timeout(500)  # for requests that were already in flight
        frame_requests = record_frame_requests(page)
        page.wait_for_timeout(1500)
        return len(frame_requests)

    open_webcam(page, "Live", "#camera")  # the preview alone
    assert count_frames_after_selecting("Round trip") == 0
    start_live_stream(page)
    expect(view := page.locator("#live img")).to_be_visible()
    assert count_frames_after_selecting("Restore") == 0

    start_live_stream(page)
    previous_frame_url = view.get_attribute("src")
    page.get_by_label("halftone").last.check()
    expect(view).not_to_have_attribute("src", previous_frame_url)
    monkeypatch.setattr("fdnn.pipeline.detect_faces", lambda *_: [])
    expect(page.locator("#live-message [role=alert]")).to_contain_text("No face in view")
