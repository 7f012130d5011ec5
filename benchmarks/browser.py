"""Times an exported site on WebAssembly in Chromium, and compares its results with Python's.

fdnn export --web site && python benchmarks/browser.py site
"""

import argparse
import json
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
from PIL import Image
from playwright.sync_api import sync_playwright

from fdnn import FDNN
from fdnn.io.images import load_image


class RequestHandler(SimpleHTTPRequestHandler):
    """It sends no headers for cross-origin isolation, so WebAssembly runs on one thread."""

    def log_message(self, format: str, *args: object) -> None:
        pass


def compute_psnr(actual: Image.Image, expected: Image.Image) -> float:
    return float(10 * np.log10(255**2 / np.square(np.asarray(actual, float) - np.asarray(expected)).mean()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("site", type=Path)
    parser.add_argument("--model", help="the pipeline that the site was exported from")
    args = parser.parse_args()
    model = FDNN.from_pretrained(args.model, backend="torch")
    manifest = json.loads((args.site / "manifest.json").read_text())
    assets = [*manifest["models"].values(), *manifest["runtimes"]["wasm"].values()]
    print(f"Download: {sum(asset['size'] for asset in assets) / 1e6:.1f} MB")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(RequestHandler, directory=args.site))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.set_default_timeout(300_000)
        page.goto(f"http://127.0.0.1:{server.server_port}/?backend=wasm")
        page.get_by_text("Ready").wait_for()
        for path in (args.site / name for name in manifest["examples"]):
            page.set_input_files("#file", path)
            page.wait_for_selector("body:not([data-state=busy])")
            print(f"{path.stem}: {page.inner_text('#status')}")
            if page.is_enabled("#download"):
                with page.expect_download() as download:
                    page.click("#download")
                actual, expected = load_image(download.value.path()), model.destylize(path)
                face_psnr = min(compute_psnr(actual.crop(x.box), expected.image.crop(x.box)) for x in expected.faces)
                print(f"  PSNR: {compute_psnr(actual, expected.image):.1f} dB; in the worst face, {face_psnr:.1f} dB")


if __name__ == "__main__":
    main()
