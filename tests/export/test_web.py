import io
import json
import re
import shutil
import subprocess
import threading
import zlib
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from fdnn import FDNN
from fdnn.errors import FDNNError
from fdnn.export import web
from fdnn.io.images import EXAMPLES_DIRECTORY, load_image, read_metadata
from fdnn.io.metadata import COMPOSITE_SOURCE_TYPE
from tests.demo.helpers import launch_chromium
from tests.export.helpers import compute_psnr
from tests.helpers import CLIP_ART, PAINTINGS, ROOT, crop_close_up, encode_to_bytes, make_blank_image

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 720}
EXAMPLE = EXAMPLES_DIRECTORY / "paintings" / "vermeer.jpg"
MIN_PSNR = 35
MIN_FACE_PSNR = 30  # noise of one level in the input moves the landmarks, and Python's own face by about 37 dB
TIMEOUT_MS = 120_000


@pytest.fixture(scope="module")
def reference_model():
    """The page has no int8 graphs."""
    return FDNN.from_pretrained(backend="torch")


@pytest.fixture(scope="module")
def site(reference_model, tmp_path_factory):
    """The exported site on a loopback server, which records the paths that are requested."""
    if not shutil.which("npm"):
        pytest.skip("needs npm on the PATH")
    directory, requests = tmp_path_factory.mktemp("site"), []
    paths = web.export_site(reference_model, directory)

    class RequestHandler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requests.append(self.path)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=directory.parent)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{directory.name}/"
        yield SimpleNamespace(url=url, directory=directory, paths=paths, requests=requests)
        server.shutdown()


@pytest.fixture(scope="module")
def loaded_page(site, tmp_path_factory):
    """One page for all tests, since loading takes seconds. Its camera shows `EXAMPLE`."""
    with launch_chromium(load_image(EXAMPLE).crop((100, 100, 420, 420)), tmp_path_factory.mktemp("camera")) as browser:
        page = browser.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.goto(site.url)
        wait_for_status(page, "Ready")
        yield page


@pytest.fixture
def page(loaded_page, site):
    """Fails a test in which the page or its worker requests anything, from any host."""
    urls = []
    loaded_page.context.on("request", record_url := lambda request: urls.append(request.url))
    loaded_page.set_viewport_size(DESKTOP)
    site.requests.clear()
    yield loaded_page
    loaded_page.context.remove_listener("request", record_url)
    assert not site.requests
    assert all(url.startswith("blob:") for url in urls)


def wait_for_status(page, text):
    page.wait_for_selector("body:not([data-state=busy])")
    expect(page.locator("#status")).to_contain_text(text)


def upload_file(page, content):
    page.set_input_files("#file", {"name": "a.png", "mimeType": "image/png", "buffer": content})


def download_result(page, status="Restored"):
    wait_for_status(page, status)
    with page.expect_download() as download:
        page.click("#download")
    content = Path(download.value.path()).read_bytes()
    assert read_metadata(io.BytesIO(content)).source_type == COMPOSITE_SOURCE_TYPE
    return load_image(io.BytesIO(content))


def assert_matches_python(actual, expected):
    """Also within each face, since most of the image is unchanged."""
    assert (actual.size, actual.mode) == (expected.image.size, expected.image.mode)
    assert compute_psnr(actual, expected.image) > MIN_PSNR
    for face in expected.faces:
        assert compute_psnr(actual.crop(face.box), expected.image.crop(face.box)) > MIN_FACE_PSNR


def test_site_has_listed_files_and_no_local_path(site):
    assert set(site.paths) == {path for path in site.directory.rglob("*") if path.is_file()}
    for path in site.directory.glob("models/*"):
        assert str(ROOT).encode() not in zlib.decompress(path.read_bytes())


def test_page_restores_example_like_python(page, reference_model):
    page.get_by_role("button", name="vermeer").click()
    assert_matches_python(download_result(page), reference_model.destylize(EXAMPLE))


def test_page_restores_close_up_like_python(page, reference_model):
    image = crop_close_up(reference_model, load_image(PAINTINGS / "delacroix.jpg"))[0]
    upload_file(page, encode_to_bytes(image))
    assert_matches_python(download_result(page), reference_model.destylize(image))


def test_page_restores_face_that_needs_the_verifier_like_python(page, reference_model):
    path = CLIP_ART / "carpenter.png"
    upload_file(page, path.read_bytes())
    assert_matches_python(download_result(page), reference_model.destylize(path))


def test_page_applies_options_to_rotated_image_on_phone(page, reference_model):
    page.set_viewport_size(PHONE)
    image = load_image(EXAMPLE).rotate(90, expand=True)
    upload_file(page, encode_to_bytes(make_blank_image()))  # without a face, each option below costs nothing
    page.click("#colors summary")
    page.fill("#strength", "0.3")
    page.fill("#skin_color", "#8d5524")
    upload_file(page, encode_to_bytes(image))
    page.click("#another")
    expected = reference_model.destylize(image, strength=0.3, seed=1, skin_color="#8d5524")
    assert_matches_python(download_result(page), expected)
    for selector in ("#comparison", "#status", "#strength", "#download"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    box = page.locator("#comparison").bounding_box()
    page.mouse.click(box["x"] + 0.8 * box["width"], box["y"] + 40)
    assert float(page.input_value("#split")) == pytest.approx(80, abs=1)
    upload_file(page, encode_to_bytes(make_blank_image()))
    page.uncheck("#use_skin_color")
    page.fill("#strength", str(reference_model.default_strength))


def test_page_restores_pasted_group_across_tiles_and_keeps_photograph(page, reference_model, photo):
    image = Image.new("RGBA", (1700, 300))
    image.paste(photo.crop((100, 0, 360, 260)), (200, 20))
    image.paste(load_image(EXAMPLE).crop((130, 130, 390, 390)), (1400, 20))
    page.evaluate(
        """(bytes) => {
            const clipboardData = new DataTransfer();
            clipboardData.items.add(new File([Uint8Array.fromHex(bytes)], "image.png"));
            document.dispatchEvent(new ClipboardEvent("paste", { clipboardData }));
        }""",
        encode_to_bytes(image).hex(),
    )
    actual = download_result(page, "Left 1 face unchanged")
    assert_matches_python(actual, reference_model.destylize(image))
    assert actual.crop((0, 0, 1000, 300)) == image.crop((0, 0, 1000, 300))
    assert np.array_equal(actual.getchannel("A"), image.getchannel("A"))
    expect(page.locator("#force")).to_be_visible()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"text", "cannot read"), (encode_to_bytes(make_blank_image((1, 1))), "No face")],
    ids=["text", "blank"],
)
def test_page_reports_unusable_file(page, content, message):
    upload_file(page, content)
    wait_for_status(page, message)
    expect(page.locator("#download")).to_be_disabled()


def test_page_restores_camera_frames_until_shot(page):
    page.click("#camera")
    expect(page.locator("#status")).to_have_text("Restored 1 face.", timeout=TIMEOUT_MS)
    page.click("#capture")
    expect(page.locator("#download")).to_be_enabled(timeout=TIMEOUT_MS)
    assert download_result(page).size == (320, 320)
    assert page.evaluate("document.querySelector('video').srcObject.active") is False


def test_page_reads_weights_and_runtime_from_its_cache(loaded_page, site):
    site.requests.clear()
    loaded_page.route("**/*", lambda route: route.continue_())  # disables the HTTP cache
    loaded_page.reload()
    expect(loaded_page.locator("#status")).to_contain_text(re.compile("Starting|Ready"), timeout=TIMEOUT_MS)
    assert any("manifest.json" in path for path in site.requests)
    assert not [path for path in site.requests if ".zlib" in path]


def test_export_site_keeps_existing_files(model, tmp_path):
    (path := tmp_path / "index.html").write_text("mine")
    for destination, message in [(tmp_path, "is not empty"), (path, "is a file")]:
        with pytest.raises(FDNNError, match=message):
            web.export_site(model, destination)
    assert path.read_text() == "mine"


@pytest.mark.parametrize(
    ("npm", "return_code", "message"), [(None, 0, "needs npm"), ("npm", 1, "E404"), ("npm", 0, "integrity hash")]
)
def test_export_site_writes_nothing_without_pinned_runtime(model, tmp_path, monkeypatch, npm, return_code, message):
    def run_npm(command, **options):
        Path(command[-1], "package.tgz").write_bytes(b"another package")
        return subprocess.CompletedProcess(command, return_code, "", "E404")

    monkeypatch.setattr(shutil, "which", lambda name: npm)
    monkeypatch.setattr(subprocess, "run", run_npm)
    with pytest.raises(FDNNError, match=message):
        web.export_site(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_runtime_has_version_of_checked_types():
    version = json.loads((ROOT / "package.json").read_text())["devDependencies"]["onnxruntime-common"]
    assert f"onnxruntime-web@{version}" == web.RUNTIME_PACKAGE
