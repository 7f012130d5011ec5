"""Times each way of calling fdnn against its baselines, alternately in one run, then each stage. Use an idle machine.

python benchmarks/latency.py [restorers] [library] [command-line] [demo] [stages]     by default, all sections
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import gradio as gr
import torch
from gradio_client import Client, handle_file
from PIL import Image, ImageOps
from restorers import RESTORER_CLASSES, prepare_restorer
from synthetic import PORTRAIT_PATH, PORTRAITS, embed_in_canvas

from fdnn import FDNN, restoration
from fdnn.demo.app import build_page, launch_page
from fdnn.demo.service import DemoService
from fdnn.demo.storage import TemporaryImageStore
from fdnn.io.images import load_image, save_image
from fdnn.models.baselines.pix2pix import UNetGenerator
from fdnn.options import VARIANTS
from fdnn.stages import StageRunner

LARGE_IMAGE_SIZE = (4000, 3000)
STAGE_ROUND_COUNT = 20
PAUSE_SECONDS = 0.03  # after a call, PyTorch's idle threads spin on the cores that the next contender needs

Contenders = Mapping[str, Callable[[], object]]


def compare_timings(title: str, contenders: Contenders, round_count: int) -> None:
    """Prints the median times over rounds that call every contender once, after one warm-up round."""
    durations: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(round_count + 1):
        for name, function in contenders.items():
            time.sleep(PAUSE_SECONDS)
            start_time = time.perf_counter()
            function()
            durations[name].append(1000 * (time.perf_counter() - start_time))
    medians = {name: statistics.median(milliseconds[1:]) for name, milliseconds in durations.items()}
    print(f"\n{title}")
    for name, median in medians.items():
        ratios = "".join(f"  {median / medians[variant]:6.2f}x {variant}" for variant in VARIANTS if variant in medians)
        print(f"  {name:<36}{median:9,.1f} ms{ratios}", flush=True)


def bind_variants(function: Callable[[str], object]) -> dict[str, Callable[[], object]]:
    return {variant: partial(function, variant) for variant in VARIANTS}


def run_python(*argv: object) -> None:
    subprocess.run([sys.executable, *map(str, argv)], check=True, capture_output=True)


def make_crop(model: FDNN, size: int) -> Image.Image:
    (face,) = model.destylize(PORTRAIT_PATH, face_size=size).faces
    assert not face.is_photo, "the benchmark would skip the generator"
    return face.crop


def benchmark_restorers(model: FDNN, directory: Path) -> None:
    crops, eager_model = [make_crop(model, 512)], model.to_variant("quality")
    eager_model.backend = "torch"
    contenders: dict[str, Callable[[], object]] = {
        "quality": partial(model.restore_crops, crops),
        "quality, eager PyTorch": partial(eager_model.restore_crops, crops),
    }
    for name, network_class in RESTORER_CLASSES.items():
        contenders |= {f"{name}, {backend}": run for backend, run in prepare_restorer(network_class()).items()}
    with torch.inference_mode():
        compare_timings("One aligned face to 512 pixels", contenders, 2)


@torch.inference_mode()
def benchmark_library(model: FDNN, directory: Path) -> None:
    models, portrait = {variant: model.to_variant(variant) for variant in VARIANTS}, load_image(PORTRAIT_PATH)
    crop, frame = make_crop(model, model.image_size), ImageOps.pad(portrait, (640, 480))
    unet = {"pix2pix's U-Net": partial(UNetGenerator().eval(), torch.rand(1, 3, 128, 128))}
    compare_timings("One aligned face", bind_variants(lambda name: models[name].restore_crops([crop])) | unet, 25)
    compare_timings("destylize, 640 x 480", bind_variants(lambda name: models[name].destylize(frame)) | unet, 25)
    input_path, output_path = directory / "large.jpg", directory / "output.jpg"
    large_images = {
        "a portrait on a painted background": embed_in_canvas(PORTRAITS[-1], LARGE_IMAGE_SIZE, 0.8),
        "a smooth close-up": ImageOps.pad(portrait, LARGE_IMAGE_SIZE),
    }
    contenders = bind_variants(lambda name: save_image(models[name].destylize(input_path).image, output_path))
    contenders["Decoding and encoding it"] = lambda: save_image(Image.open(input_path), output_path)
    for title, image in large_images.items():
        image.save(input_path, quality=92)
        compare_timings(f"12-megapixel JPEG, file to file: {title}", contenders, 5)


def benchmark_command_line(model: FDNN, directory: Path) -> None:
    argv = ["-m", "fdnn", "destylize", PORTRAIT_PATH, "-o", directory / "cli", "--overwrite", "--variant"]
    contenders = bind_variants(partial(run_python, *argv)) | {"import torch": partial(run_python, "-c", "import torch")}
    compare_timings("First result from the command line", contenders, 3)


def benchmark_demo(model: FDNN, directory: Path) -> None:
    embed_in_canvas(PORTRAITS[-1], LARGE_IMAGE_SIZE, 0.8).save(large_path := directory / "upload.jpg", quality=92)
    launch_options = {"server_name": "127.0.0.1", "prevent_thread_lock": True, "quiet": True}
    with TemporaryImageStore() as store:
        echo_page = gr.Interface(
            lambda image: image, gr.Image(), gr.Image(format="png"), api_name="destylize", analytics_enabled=False
        )
        echo_page.launch(**launch_options)  # type: ignore[arg-type]
        launch_page(page := build_page(DemoService(model), store), **launch_options)
        clients = [Client(app.local_url, verbose=False, download_files=directory) for app in (page, echo_page)]
        for title, path, round_count in (("400 x 400", PORTRAIT_PATH, 9), ("12 megapixels", large_path, 2)):
            request, echo = (partial(client.predict, handle_file(path), api_name="/destylize") for client in clients)
            contenders = {variant: partial(request, variant=variant) for variant in VARIANTS}
            compare_timings(f"A request to the demo, {title}", {**contenders, "Returning the input": echo}, round_count)


def measure_stages(model: FDNN) -> dict[str, float]:
    """Returns the median milliseconds that each stage takes within `destylize`, for one face in a 640 x 480 image."""
    frame = ImageOps.pad(load_image(PORTRAIT_PATH), (640, 480))
    component_names = {network: name for name, network in model.get_components().items()}
    rounds: list[Counter[str]] = []

    def add_timer(function: Callable[..., Any], stage: str | None) -> Callable[..., Any]:
        def run_timed(*args: Any, **kwargs: Any) -> Any:
            start_time = time.perf_counter_ns()
            result = function(*args, **kwargs)
            rounds[-1][stage or f"`{component_names[args[1]]}`"] += time.perf_counter_ns() - start_time
            return result

        return run_timed

    timed_functions = [
        (FDNN, "detect_faces", "Detection"),
        (restoration, "warp_face", "Alignment"),
        (StageRunner, "_run_network", None),  # one stage per component
        (restoration, "make_face_layer", "Mask and lighting"),
        (restoration, "hide_padding", "Padding"),
        (restoration, "paste_faces", "Pasting"),
        (FDNN, "destylize", "Total"),
    ]
    with ExitStack() as stack:
        for owner, name, stage in timed_functions:
            stack.enter_context(patch.object(owner, name, add_timer(getattr(owner, name), stage)))
        for _ in range(STAGE_ROUND_COUNT + 1):  # the first is a warm-up
            durations: Counter[str] = Counter()
            rounds.append(durations)
            model.destylize(frame, force=True)
            total = durations.pop("Total")
            durations.update({"Other": total - durations.total(), "Total": total})
    return {stage: statistics.median(durations[stage] for durations in rounds[1:]) / 1e6 for stage in rounds[-1]}


def benchmark_stages(model: FDNN, directory: Path) -> None:
    quality_milliseconds, fast_milliseconds = (measure_stages(model.to_variant(name)) for name in ("quality", "fast"))
    print("\n| Stage | Quality, ms | Fast, ms |\n|---|---|---|")
    for stage, milliseconds in quality_milliseconds.items():
        fast_cell = f"{fast_milliseconds[stage]:.1f}" if stage in fast_milliseconds else ""
        print(f"| {stage} | {milliseconds:.1f} | {fast_cell} |")


SECTIONS = {
    "restorers": benchmark_restorers,
    "library": benchmark_library,
    "command-line": benchmark_command_line,
    "demo": benchmark_demo,
    "stages": benchmark_stages,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=SECTIONS)
    names, model = parser.parse_args().sections or SECTIONS, FDNN.from_pretrained()
    print(f"{model.backend} backend, {torch.get_num_threads()} threads, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        for name in names:
            SECTIONS[name](model, Path(directory))


if __name__ == "__main__":
    main()
