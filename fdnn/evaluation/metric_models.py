"""The two networks behind the model-based metrics, from the `eval` extra. Neither may appear in a training loss."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import cached_property
from importlib.util import find_spec
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from ..errors import FDNNError
from ..io.files import atomic_write
from ..io.images import to_float_tensor
from .metrics import METRIC_IMAGE_SIZE

FACE_CROP_BOX = (22, 35, 106, 119)  # the region of a 128-pixel aligned crop that both networks receive
DLIB_INPUT_SIZE = 150
DINOV2_INPUT_SIZE = 112
KERNEL_DISTANCE_INPUT_SIZE = 168
DINOV2_MODEL_ID = "facebook/dinov2-small"
BATCH_SIZE = 25
PHOTO_PROBE_PATH = Path(__file__).with_name("photo_probe.json")
CACHE_METADATA = {"fdnn_embedding_cache": "1"}  # change the version when a metric model changes
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def crop_face_region(face: Image.Image, size: int) -> Image.Image:
    """Crops `FACE_CROP_BOX` from an aligned face of any resolution, and resizes it to `size` pixels."""
    left, top, right, bottom = (round(value * face.width / METRIC_IMAGE_SIZE) for value in FACE_CROP_BOX)
    return face.crop((left, top, right, bottom)).resize((size, size), Image.Resampling.BICUBIC)


def _read_embedding_cache(path: Path) -> dict[str, Tensor]:
    """Returns an empty cache if `path` does not exist. Any other kind of file is rejected, so it is never replaced."""
    if not path.exists():
        return {}
    message = f"--embedding-cache {path} exists and is not an embedding cache of this release. Pass another path."
    try:
        with safe_open(path, "pt") as file:
            if file.metadata() != CACHE_METADATA:
                raise FDNNError(message)
            return {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (it is not a mapping)
    except (SafetensorError, OSError) as error:
        raise FDNNError(message) from error


class MetricModels:
    """Embeds aligned faces. Embeddings are cached by pixel content, so each distinct face is embedded once.

    With `cache_path`, the cache starts from that file, and `save_cache` updates it.
    """

    def __init__(self, cache_path: Path | None = None) -> None:
        if missing := [name for name in ("dlib", "face_recognition_models", "transformers") if not find_spec(name)]:
            raise FDNNError(
                f"The metric models need {', '.join(missing)}. Run pip install '.[eval]', or add --no-judges."
            )
        self.cache_path = cache_path
        self._cache = _read_embedding_cache(cache_path) if cache_path else {}

    def save_cache(self) -> None:
        """Merges this run's embeddings into `cache_path`, which another run may have extended in the meantime."""
        if self.cache_path is None:
            return
        stored = _read_embedding_cache(self.cache_path)
        if new := {key: embedding.clone() for key, embedding in self._cache.items() if key not in stored}:
            with atomic_write(self.cache_path) as temporary_path:
                temporary_path.write_bytes(save(stored | new, CACHE_METADATA))

    @cached_property
    def _face_recognizer(self) -> Any:
        import dlib

        # Importing face_recognition_models requires pkg_resources, which setuptools has removed.
        directory = Path(find_spec("face_recognition_models").origin).parent  # type: ignore[union-attr,arg-type]
        return dlib.face_recognition_model_v1(str(directory / "models/dlib_face_recognition_resnet_model_v1.dat"))

    @cached_property
    def _dinov2(self) -> Any:
        from transformers import AutoModel

        return AutoModel.from_pretrained(DINOV2_MODEL_ID, use_kernels=False).eval()

    def _run_face_recognizer(self, crops: Sequence[Image.Image]) -> Tensor:
        return torch.tensor([list(self._face_recognizer.compute_face_descriptor(np.array(crop))) for crop in crops])

    @torch.no_grad()
    def _run_dinov2(self, crops: Sequence[Image.Image]) -> Tensor:
        mean, std = (torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
        # The pooled output is a view of every token's features, which a cached view would keep in memory.
        return self._dinov2((to_float_tensor(crops) - mean) / std).pooler_output.clone()

    def _embed(
        self, name: str, run_network: Callable[[Sequence[Image.Image]], Tensor], crops: Sequence[Image.Image]
    ) -> Tensor:
        keys = [f"{name}/{hashlib.sha256(crop.tobytes()).hexdigest()[:32]}" for crop in crops]
        uncached = {key: crop for key, crop in zip(keys, crops, strict=True) if key not in self._cache}
        for batch_keys in batched(uncached, BATCH_SIZE):
            self._cache.update(zip(batch_keys, run_network([uncached[key] for key in batch_keys]), strict=True))
        return torch.stack([self._cache[key] for key in keys])

    def embed_identity(self, faces: Sequence[Image.Image]) -> Tensor:
        """The embeddings of dlib's face recognition ResNet, N x 128."""
        return self._embed(
            "dlib", self._run_face_recognizer, [crop_face_region(face, DLIB_INPUT_SIZE) for face in faces]
        )

    def embed_dinov2(self, faces: Sequence[Image.Image], size: int = DINOV2_INPUT_SIZE) -> Tensor:
        """The pooled DINOv2-small features of the face region at `size` pixels, N x 384."""
        return self.embed_dinov2_crops([crop_face_region(face, size) for face in faces])

    def embed_dinov2_crops(self, crops: Sequence[Image.Image]) -> Tensor:
        """`embed_dinov2` for results of `crop_face_region`, all of one size."""
        return self._embed("dinov2", self._run_dinov2, crops)

    def classify_photos(self, faces: Sequence[Image.Image]) -> Tensor:
        """1 for each face that the linear probe (benchmarks/fit_probe.py) classifies as a photograph, otherwise 0."""
        probe = json.loads(PHOTO_PROBE_PATH.read_text())
        return (self.embed_dinov2(faces) @ torch.tensor(probe["weight"]) + probe["bias"] > 0).float()
