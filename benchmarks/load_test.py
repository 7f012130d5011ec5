"""Runs concurrent clients against `python app.py` on loopback, checks every response, and samples the server's memory.

python benchmarks/load_test.py [--clients 20] [--seconds 120]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from gradio_client import Client, handle_file
from synthetic import PORTRAIT_PATH

from fdnn import FDNN
from fdnn.io.images import load_image

APP_PATH = Path(__file__).parent.parent / "app.py"
MEMORY_SAMPLE_COUNT = 6


def run_client(url: str, image_path: Path, expected: np.ndarray, deadline: float) -> list[tuple[float, bool]]:
    """Returns each request's latency, and whether its response is the result for this client's own image."""
    client, responses = Client(url, verbose=False, download_files=image_path.parent), []
    while (start_time := time.monotonic()) < deadline:
        actual = np.array(load_image(client.predict(handle_file(image_path), api_name="/destylize")[0]), int)
        latency = time.monotonic() - start_time
        responses.append((latency, actual.shape == expected.shape and abs(actual - expected).max() < 3))
    client.close()
    return responses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--seconds", type=int, default=120)
    args = parser.parse_args()
    model, portrait = FDNN.from_pretrained(), load_image(PORTRAIT_PATH)
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor(args.clients) as pool:
        image_paths = [Path(directory, f"{index}.png") for index in range(args.clients)]
        for index, path in enumerate(image_paths):
            portrait.rotate(index % 20 - 10).save(path)
        expected = [np.array(model.destylize(path).image) for path in image_paths]
        environment = os.environ | {"GRADIO_TEMP_DIR": f"{directory}/server", "GRADIO_SERVER_NAME": "127.0.0.1"}
        server = psutil.Popen([sys.executable, "-u", APP_PATH], stdout=subprocess.PIPE, text=True, env=environment)
        try:
            url = next(match[0] for line in server.stdout if (match := re.search(r"http://127\S+", line)))
            deadline = time.monotonic() + args.seconds
            futures = [
                pool.submit(run_client, url, *pair, deadline) for pair in zip(image_paths, expected, strict=True)
            ]
            memory_megabytes = []
            for _ in range(MEMORY_SAMPLE_COUNT):
                time.sleep(args.seconds / MEMORY_SAMPLE_COUNT)
                memory_megabytes.append(server.memory_info().rss >> 20)
            latencies, is_correct = zip(*(response for future in futures for response in future.result()), strict=True)
        finally:
            server.terminate()
    error_count = len(is_correct) - sum(is_correct)
    print(f"{len(is_correct)} responses, {error_count} incorrect; median latency {statistics.median(latencies):.1f} s")
    print("Server memory in MB, at even intervals:", *memory_megabytes)


if __name__ == "__main__":
    main()
