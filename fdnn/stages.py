"""The networks of a pipeline, applied to aligned faces: classify, generate, refine, upscale and parse.

Images are N x 3 x S x S in [0, 1]. No control flow depends on a tensor's values, so the ONNX export traces this code.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from .backends import Backend
from .errors import FDNNError
from .face.hints import correct_colors, make_color_hints, stack_colors
from .models.conditioning import make_empty_conditioning
from .models.face_parser import FaceParser
from .models.layers import gaussian_blur, get_chroma, get_luma
from .models.photo_classifier import AnyPhotoClassifier
from .models.pretrained import PretrainedModel
from .models.refiner import NOISE_CHANNELS, Refiner
from .models.upscaler import Upscaler
from .noise import Seed, make_latent, make_normal_noise
from .options import RestorationOptions

REFINER_NOISE_STREAM = 1  # each pass of the upscaler takes the next one
# A face with a lower logit is artwork in any context, such as a painting on the wall of a photographed room.
MIN_PHOTO_LOGIT = -2.0


@dataclass(frozen=True)
class Controls:
    """What steers the networks, besides the image. Only `strength` can differ between the faces of a batch."""

    strength: Tensor | None  # 1 or N values, or None if the generator has no such input
    seed: Seed = 0
    colors: Tensor | None = None  # see `make_color_hints`

    @staticmethod
    def from_options(options: RestorationOptions, face_count: int) -> "Controls":
        strength = options.strength
        if strength is not None:
            strength = torch.as_tensor(strength if isinstance(strength, Tensor) else float(strength)).flatten()
            if len(strength) != 1 and len(strength) != face_count:
                raise FDNNError(f"strength has {len(strength)} values for {face_count} faces. Pass 1 or {face_count}.")
        return Controls(strength, options.seed, stack_colors(options.colors) if options.colors else None)


@dataclass(frozen=True)
class StageRunner:
    """Runs a pipeline's components on one backend."""

    generator: PretrainedModel
    photo_classifier: AnyPhotoClassifier | None
    face_parser: FaceParser
    refiner: Refiner | None
    upscaler: Upscaler | None
    backend: Backend

    @property
    def image_size(self) -> int:
        """The side length of the generator's input."""
        return self.generator.config.image_size

    @property
    def generated_size(self) -> int:
        """The side length of a face before the upscaler."""
        if self.refiner is not None:
            return 2 * self.image_size
        return getattr(self.generator.config, "output_size", self.image_size)

    @property
    def batch_size(self) -> int:
        """How many faces to restore at once. It bounds the memory for a crowd; only a GPU gains from a larger one."""
        return 32 if self.generator.device.type == "cuda" else 8

    @property
    def accepts_colors(self) -> bool:
        return "hints" in self.generator.input_names

    @property
    def accepts_contexts(self) -> bool:
        return self.photo_classifier is not None and self.photo_classifier.config.context_weight > 0

    def accepts_seed(self, face_size: int) -> bool:
        """Returns whether a network that runs for `face_size` has a latent or a noise input."""
        is_upscaled = self.upscaler is not None and face_size > self.generated_size
        return "latent" in self.generator.input_names or self.refiner is not None or is_upscaled

    def classify_photos(self, image: Tensor) -> Tensor:
        """Returns N booleans: True for a photograph. `image` has `image_size`, and is classified without contexts."""
        if self.photo_classifier is None:
            return torch.zeros_like(image[:, 0, 0, 0], dtype=torch.bool)
        return self.compute_photo_logits(image) >= self.photo_classifier.config.threshold

    def compute_photo_logits(self, image: Tensor) -> Tensor:
        """Returns the classifier's N logits for aligned crops or for context crops."""
        assert self.photo_classifier is not None
        return self._run_network(self.photo_classifier, image=image)

    def select_photos(self, logits: Tensor, context_logits: Tensor) -> Tensor:
        """Returns N booleans: True for a photograph. It requires faces whose `logits` are at least MIN_PHOTO_LOGIT."""
        assert self.photo_classifier is not None
        config = self.photo_classifier.config
        return logits + config.context_weight * (context_logits - logits) >= config.threshold + config.context_margin

    def parse_faces(self, image: Tensor) -> Tensor:
        """Returns the logits of `FaceClass` at the parser's size, for an `image` of any size."""
        return self._run_network(self.face_parser, image=resize_images(image, self.face_parser.config.image_size))

    def generate_faces(self, image: Tensor, controls: Controls, face_size: int) -> Tensor:
        """Restores every face of `image`, which has `image_size`. The result has `face_size`, and is not clamped."""
        image = image.to(self.generator.device, self.generator.dtype)

        def expand_to_batch(value: Tensor) -> Tensor:
            return value.to(image).expand(image.shape[0], *value.shape[1:])

        inputs = {"image": image, **make_empty_conditioning(image)}
        if controls.strength is not None:
            inputs["strength"] = controls.strength.to(image).expand(image.shape[0])
        if isinstance(controls.seed, Tensor) or controls.seed:
            inputs["latent"] = expand_to_batch(make_latent(controls.seed))
        faces = self._run_network(self.generator, **inputs)
        if controls.colors is not None:
            faces, colors = resize_images(faces, self.image_size).clamp(0, 1), controls.colors.to(image.device)
            # In float32, since the weights of a small region underflow in float16.
            class_logits = resize_images(self.parse_faces(faces), self.image_size).float()
            inputs["hints"] = make_color_hints(faces.float(), class_logits, colors).to(image.dtype)
            faces = self._run_network(self.generator, **inputs).clamp(0, 1).float()
            faces = correct_colors(faces, resize_images(class_logits, int(faces.shape[3])), colors).to(image.dtype)

        stream = REFINER_NOISE_STREAM
        if self.refiner is not None:  # even for a smaller face_size, since it repairs the face
            noise = expand_to_batch(make_normal_noise(controls.seed, stream, NOISE_CHANNELS, self.image_size))
            coarse = resize_images(faces, self.image_size).clamp(0, 1)
            faces = self._run_network(self.refiner, **inputs, coarse=coarse, noise=noise)
        if self.upscaler is not None and faces.shape[3] < face_size:
            faces = suppress_pixel_artifacts(faces)
        while self.upscaler is not None and faces.shape[3] < face_size:
            stream += 1
            noise = expand_to_batch(make_normal_noise(controls.seed, stream, 1, int(faces.shape[3])))
            faces = self._run_network(self.upscaler, image=faces.clamp(0, 1), noise=noise)
        return resize_images(faces, face_size)

    def restore_batch(self, batch: Tensor, controls: Controls, force: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns the restoration of `batch` at the same size, and which faces are photographs.

        Those are returned unchanged, unless the boolean `force` is set. They are generated all the same, which keeps
        every shape independent of the data.
        """
        image = batch if batch.shape[3] == self.image_size else resize_images(batch, self.image_size).clamp(0, 1)
        is_photo = self.classify_photos(image)
        is_unchanged = is_photo if force is None else is_photo & ~force
        generated = self.generate_faces(image, controls, int(batch.shape[3]))
        return torch.where(is_unchanged.reshape(-1, 1, 1, 1), batch, generated).clamp(0, 1), is_photo

    def _run_network(self, network: PretrainedModel, **inputs: Tensor) -> Tensor:
        """Passes `network` only the inputs that it declares."""
        return self.backend.prepare(network)(*(inputs[name] for name in network.input_names))


def suppress_pixel_artifacts(faces: Tensor) -> Tensor:
    """Blurs a generated face's single-pixel ringing and color fringes, which the upscaler would sharpen into cracks."""
    return gaussian_blur(get_luma(faces), 0.45) + gaussian_blur(get_chroma(faces), 1.0)


def resize_images(images: Tensor, size: int) -> Tensor:
    """Resamples N x C x S x S with Pillow's Lanczos filter, as two matrix products, which export exactly."""
    if images.shape[3] == size:
        return images
    matrix = images.new_tensor(make_resampling_matrix(int(images.shape[3]), size, Image.Resampling.LANCZOS))
    return matrix.T @ (images @ matrix)


@cache
def make_resampling_matrix(input_size: int, output_size: int, resample: Image.Resampling) -> np.ndarray:
    """Returns the input_size x output_size weights with which Pillow resamples one axis."""
    identity = Image.fromarray(np.eye(input_size, dtype=np.float32))
    return np.array(identity.resize((output_size, input_size), resample))
