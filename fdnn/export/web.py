"""Export of a pipeline as a static site, which runs in the user's browser on onnxruntime-web."""

import base64
import hashlib
import io
import json
import os
import shutil
import subprocess
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import FDNNError
from ..face import detection
from ..face.hints import COLOR_NAMES
from ..io.files import atomic_write
from ..io.images import EXAMPLES_DIRECTORY, MAX_PIXELS, encode_image
from ..io.metadata import Metadata
from ..pipeline import FDNN
from .tracing import check_export_extra

PAGE_DIRECTORY = Path(__file__).parent.parent / "demo" / "web"
PAGE_SUFFIXES = (".html", ".css", ".js")
RUNTIME_PACKAGE = "onnxruntime-web@1.31.1"  # package.json has the types of the same version
RUNTIME_INTEGRITY = "sha512-5GeH+bWQ+HxM10z7erGlsWqryrwMbSvm/1tkIsKTT48g0fI19VXVVC435t4t7VsPdSQeS7NmuZPXrQ73k82URw=="
# A browser downloads one of these. The build for WebGPU is twice as large, and runs WebAssembly too.
RUNTIME_FILES = {
    "wasm": {"module": "ort.wasm.bundle.min.mjs", "binary": "ort-wasm-simd-threaded.wasm"},
    "webgpu": {"module": "ort.webgpu.bundle.min.mjs", "binary": "ort-wasm-simd-threaded.asyncify.wasm"},
}
DETECTION_CONSTANTS = """
    MIN_FIRST_LEVEL_SIZE LEVEL_RATIO MAX_COARSE_LEVEL_SIZE LAST_LEVEL_SIZES TILE_SIZE TILE_OVERLAP MIN_FACE_SIZE
    HIGH_SCORE_THRESHOLD REFINEMENT_CROP_SIZE MIN_CROP_OVERSAMPLING NMS_DISTANCE PADDING_VALUE
    MIN_VERIFIED_SCORE MAX_VERIFIED_SCORE RETRY_LEVEL_SIZES MIN_RETRY_SCORE RETRY_SCORE_THRESHOLD
""".split()


def export_site(model: FDNN, output_directory: str | os.PathLike[str], *, overwrite: bool = False) -> list[Path]:
    """Writes the page, its graphs, the runtime and the examples, and returns their paths. It needs npm.

    With `overwrite`, it replaces these files in a directory that is not empty, and keeps any others.
    """
    directory = Path(output_directory)
    if directory.is_file():
        raise FDNNError(f"{directory} is a file. Pass a directory for the site.")
    if not overwrite and any(directory.glob("*")):
        raise FDNNError(f"{directory} is not empty. Add --overwrite, or choose another directory.")
    check_export_extra()
    from .web_graphs import NEIGHBOR_COUNT, export_graphs  # it imports the extra

    runtime, graphs = download_runtime(), export_graphs(model)
    files = {path.name: path.read_bytes() for path in PAGE_DIRECTORY.iterdir() if path.suffix in PAGE_SUFFIXES}
    examples = {f"examples/{path.name}": path.read_bytes() for path in sorted(EXAMPLES_DIRECTORY.glob("paintings/*"))}
    files |= examples | {"examples/credits.txt": (EXAMPLES_DIRECTORY / "README.md").read_bytes()}

    def add_asset(path: str, content: bytes) -> dict[str, Any]:
        """The URL changes with the content, so that a browser's cache is never stale."""
        if not path.endswith(".mjs"):  # few hosts compress binary files, although it halves the download
            path, content = f"{path}.zlib", zlib.compress(content, 3)
        files[path] = content
        return {"url": f"{path}?v={hashlib.sha256(content).hexdigest()[:16]}", "size": len(content)}

    manifest = {  # see `Manifest` in types.d.ts
        "runtimes": {
            backend: {role: add_asset(f"runtime/{name}", runtime[name]) for role, name in names.items()}
            for backend, names in RUNTIME_FILES.items()
        },
        "models": {name: add_asset(f"models/{name}", content) for name, content in graphs.items()},
        "examples": list(examples),
        "detection": {
            "SCORE_THRESHOLD": model.detector.config.threshold,
            "HAS_VERIFIER": model.verifier is not None,
            **{name: getattr(detection, name) for name in DETECTION_CONSTANTS},
        },
        "neighborCount": NEIGHBOR_COUNT,
        "maxPixels": MAX_PIXELS,
        "defaultStrength": model.default_strength,
        "acceptsSeed": model.make_stage_runner().accepts_seed(model.face_size),
        "colorNames": COLOR_NAMES if "generate_colors.onnx" in graphs else [],
        "labelChunks": list(encode_label_chunks()),
    }
    files["manifest.json"] = json.dumps(manifest).encode()
    for name, content in files.items():
        with atomic_write(directory / name) as temporary_path:
            temporary_path.write_bytes(content)
    return [directory / name for name in files]


def download_runtime() -> dict[str, bytes]:
    """Returns `RUNTIME_FILES` by name, from npm's cache or from the registry that npm is configured for."""
    if not (npm := shutil.which("npm")):
        raise FDNNError(f"The site needs npm, to download {RUNTIME_PACKAGE}. Install Node.js.")
    with tempfile.TemporaryDirectory() as directory:
        command = [
            npm,
            "pack",
            RUNTIME_PACKAGE,
            "--prefer-offline",
            "--loglevel=error",
            "--pack-destination",
            directory,
        ]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise FDNNError(f"npm could not download {RUNTIME_PACKAGE}. Check its registry.\n{result.stderr.strip()}")
        content = next(Path(directory).iterdir()).read_bytes()
    if f"sha512-{base64.b64encode(hashlib.sha512(content).digest()).decode()}" != RUNTIME_INTEGRITY:
        raise FDNNError(f"{RUNTIME_PACKAGE} from npm does not have the pinned integrity hash. Check npm's registry.")
    paths = {f"package/dist/{name}": name for names in RUNTIME_FILES.values() for name in names.values()}
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        return {paths[x.name]: file.read() for x in archive if x.name in paths and (file := archive.extractfile(x))}


def encode_label_chunks() -> bytes:
    """Returns the PNG chunks that label generated content. The page inserts them after a PNG's header."""
    encode_image(Image.new("RGB", (1, 1)), buffer := io.BytesIO(), ".png", Metadata().mark_synthetic())
    content = buffer.getvalue()
    return content[33 : content.rindex(b"IDAT") - 4]  # between the signature with IHDR, and the length of IDAT
