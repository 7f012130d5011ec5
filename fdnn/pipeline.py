"""`FDNN`, which holds the networks and is the public interface. `stages` and `restoration` do its computation."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack

import torch
from PIL import Image
from torch import Tensor, nn

from .backends import Backend, create_backend
from .errors import FDNNError, NoFaceError
from .face.detection import Detection, Eyes, detect_faces, make_detections_from_eyes
from .io.images import ImageInput, composite_on_white, load_image
from .models.detector import FaceDetector
from .models.face_parser import FaceParser
from .models.photo_classifier import AnyPhotoClassifier
from .models.pretrained import (
    BUNDLED_WEIGHTS_DIRECTORY,
    ModelSource,
    PipelineConfig,
    PretrainedModel,
    load_components,
    move_to_device,
    save_components,
)
from .models.refiner import Refiner
from .models.upscaler import Upscaler
from .models.verifier import FaceVerifier
from .options import (
    FACE_SIZES,
    Color,
    RestorationKeywords,
    RestorationOptions,
    get_excluded_components,
    parse_color,
    parse_face_size,
    parse_force,
    parse_seed,
    select_faces,
    validate_selection,
    validate_strength,
)
from .restoration import (
    DestylizationResult,
    RestoredFace,
    restore_aligned_crops,
    restore_aligned_image,
    restore_detected_faces,
)
from .stages import Controls, StageRunner

__all__ = ["FDNN", "DestylizationResult", "RestoredFace"]

FINDER_COMPONENTS = ("detector", "verifier")


class FDNN(nn.Module):
    """Turns painted, sketched or filtered faces into photographs. One instance can serve many threads.

    Each component is a submodule, named after its constructor parameter and its class's `component_name`. Without a
    `photo_classifier`, photographs are restored like any other face. `detector` and `face_parser` default to the
    bundled ones. The bundled `verifier` is the default only together with the bundled detector.
    """

    def __init__(
        self,
        generator: PretrainedModel,
        photo_classifier: AnyPhotoClassifier | None = None,
        detector: FaceDetector | None = None,
        refiner: Refiner | None = None,
        upscaler: Upscaler | None = None,
        face_parser: FaceParser | None = None,
        verifier: FaceVerifier | None = None,
        *,
        config: PipelineConfig | None = None,
    ) -> None:
        super().__init__()
        if refiner is not None and refiner.config.image_size != generator.config.image_size:
            raise FDNNError(
                f"The refiner has image_size {refiner.config.image_size}, but the generator has "
                f"{generator.config.image_size}. Pass the refiner that was trained for this generator."
            )
        self.generator = generator
        self.photo_classifier = photo_classifier
        self.refiner, self.upscaler = refiner, upscaler
        self.detector = FaceDetector.from_pretrained(device=generator.device) if detector is None else detector
        if detector is None and verifier is None:
            verifier = FaceVerifier.from_pretrained(device=generator.device)
        self.face_parser = FaceParser.from_pretrained(device=generator.device) if face_parser is None else face_parser
        self.verifier = verifier
        self.config = config or PipelineConfig()
        self._backend = create_backend("torch", generator.device)

    @classmethod
    def from_pretrained(
        cls,
        name: ModelSource | None = None,
        *,
        variant: str = "quality",
        finder: ModelSource | None = None,
        device: str | torch.device = "cpu",
        backend: str | None = None,
        **hub_options: Any,
    ) -> Self:
        """Loads a directory, a Hub id, or by default the bundled weights, in eval mode.

        `variant` is "quality" for every stored component, or "fast", which reads neither the refiner nor the upscaler.
        `finder` names another face detector, which runs without a verifier, or a pipeline to take both from. `backend`
        is "torch" or "onnxruntime"; the default is ONNX Runtime on a CPU, if it is installed. `hub_options` are
        `revision`, `token`, `cache_dir` and `local_files_only`.
        """
        source = BUNDLED_WEIGHTS_DIRECTORY if name is None else name
        config, components = load_components(source, hub_options, excluded_names=get_excluded_components(variant))
        if "generator" not in components:
            raise FDNNError(f"{source} does not hold an fdnn generator, only {', '.join(components)}. Pass a pipeline.")
        if unknown := sorted(set(components) - set(inspect.signature(cls).parameters)):
            raise FDNNError(f"{source} has components that this release cannot use: {unknown}. Upgrade fdnn.")
        if finder is not None:
            hub_options.pop("revision", None)  # it belongs to the pipeline's repository
            _, finder_components = load_components(finder, hub_options, names=FINDER_COMPONENTS)
            if "detector" not in finder_components:
                raise FDNNError(f"{finder} does not hold an fdnn detector. Pass one that fdnn saved.")
            components.pop("verifier", None)  # it could reject the faces that another detector was trained to find
            components |= {name: network for name, network in finder_components.items() if name in FINDER_COMPONENTS}
        model = move_to_device(cls(**components, config=config), device).eval()  # type: ignore[arg-type]
        model.backend = backend
        return model

    def to_variant(self, variant: str) -> Self:
        """Returns a pipeline that shares this one's backend and those of its components that `variant` uses."""
        excluded_names = get_excluded_components(variant)
        components = {name: network for name, network in self.get_components().items() if name not in excluded_names}
        model = type(self)(**components, config=self.config)  # type: ignore[arg-type]
        model.training, model._backend = self.training, self._backend
        return model

    def save_pretrained(self, directory: str | os.PathLike[str]) -> None:
        """Writes config.json and a subdirectory for each component."""
        save_components(Path(directory), self.config, self.get_components())

    def push_to_hub(
        self, repo_id: str, *, private: bool | None = True, token: str | None = None, commit_message: str | None = None
    ) -> str:
        """Uploads the pipeline with a model card, and returns its URL. Only `private=False` makes it public."""
        from .hub.publish import push_model  # the Hub's client is slow to import

        return push_model(self, repo_id, public=private is False, token=token, commit_message=commit_message)

    def get_components(self) -> dict[str, PretrainedModel]:
        return {name: module for name, module in self.named_children() if isinstance(module, PretrainedModel)}

    def make_stage_runner(self, backend: Backend | None = None) -> StageRunner:
        """Returns a runner of the current components, by default on this pipeline's backend."""
        networks = self.generator, self.photo_classifier, self.face_parser, self.refiner, self.upscaler
        return StageRunner(*networks, backend or self._backend)

    @property
    def backend(self) -> str:
        """The backend of the methods that take images: "torch" or "onnxruntime". Assign a name to change it.

        It reads "torch" while ONNX Runtime can run no component, as in training mode, in float64 or on a GPU.
        """
        return self._backend.name if any(map(self._backend.supports, self.get_components().values())) else Backend.name

    @backend.setter
    def backend(self, name: str | None) -> None:
        self._backend = create_backend(name, self.device)

    @property
    def device(self) -> torch.device:
        return self.generator.device

    @property
    def image_size(self) -> int:
        """The side length of the generator's input."""
        return self.generator.config.image_size

    @property
    def face_size(self) -> int:
        """The default side length of a restored face: 512 with an upscaler, else that of the last network's output."""
        generated_size = self.make_stage_runner().generated_size
        return generated_size if self.upscaler is None else max(*FACE_SIZES, generated_size)

    @property
    def supported_face_sizes(self) -> list[int]:
        """128, 256 and 512, and this model's own sizes. A size that no network produces is resampled."""
        return sorted({*FACE_SIZES, self.image_size, self.face_size})

    @property
    def default_strength(self) -> float | None:
        """None if the generator has no strength input."""
        return self.generator.config.default_strength if "strength" in self.generator.input_names else None

    def resolve_strength(self, strength: float | Tensor | None) -> float | Tensor | None:
        """Returns `strength` after validating it, or the default if it is None."""
        if strength is None:
            return self.default_strength
        if self.default_strength is None:
            raise FDNNError(f"This model ({self.generator.model_type}) has no strength input. Omit strength.")
        validate_strength(strength)
        return strength

    def resolve_options(
        self,
        strength: float | Tensor | None = None,
        *,
        face_size: int | None = None,
        seed: int = 0,
        skin_color: Color | None = None,
        hair_color: Color | None = None,
        eye_color: Color | None = None,
        force: bool = False,
    ) -> RestorationOptions:
        """Validates the options against this model, and fills in its defaults."""
        runner, seed = self.make_stage_runner(), parse_seed(seed)
        face_size = self.face_size if face_size is None else parse_face_size(face_size, self.supported_face_sizes)
        if seed and not runner.accepts_seed(face_size):
            raise FDNNError(
                f"seed={seed} would have no effect: this model has no latent or noise input at "
                f"face_size={face_size}. Omit seed, or use the bundled model."
            )
        requested = {"skin_color": skin_color, "hair_color": hair_color, "eye_color": eye_color}
        colors = {name: parse_color(name, color) for name, color in requested.items() if color is not None}
        if colors and not runner.accepts_colors:
            name = next(iter(colors))
            raise FDNNError(
                f"{name}={requested[name]!r} needs a generator with color hints, which this model lacks. "
                f"Omit {name}, or use the bundled model."
            )
        return RestorationOptions(face_size, self.resolve_strength(strength), seed, colors, parse_force(force))

    def validate_options(
        self,
        strength: float | None = None,
        max_faces: int | None = None,
        *,
        face_indices: Sequence[int] | None = None,
        **options: Unpack[RestorationKeywords],
    ) -> None:
        """Raises `FDNNError` for an invalid option of `destylize`, so that callers can check before any work."""
        self.resolve_options(strength, **options)
        validate_selection(max_faces, face_indices)

    def forward(self, batch: Tensor, strength: float | Tensor | None = None) -> Tensor:
        """Restores aligned faces, N x 3 x S x S in [0, 1], where S is 128, 256 or 512. `strength` is one number or N.

        The output has the same shape and range. This always runs PyTorch, whatever `backend` is.
        """
        sizes = self.supported_face_sizes
        shapes = [(3, size, size) for size in sizes]
        if not isinstance(batch, Tensor) or batch.shape[1:] not in shapes or not batch.is_floating_point():
            actual = f"{batch.dtype} {tuple(batch.shape)}" if isinstance(batch, Tensor) else type(batch).__name__
            raise FDNNError(
                f"batch must be a float tensor of N x 3 x S x S in [0, 1], with S one of {', '.join(map(str, sizes))}, "
                f"not {actual}. For images, call destylize()."
            )
        controls = Controls.from_options(self.resolve_options(strength), batch.shape[0])
        return self.make_stage_runner(Backend()).restore_batch(batch.to(self.device, self.generator.dtype), controls)[0]

    def destylize(
        self,
        image: ImageInput,
        *,
        aligned: bool = False,
        eyes: Eyes | None = None,
        max_faces: int | None = None,
        strength: float | None = None,
        face_size: int | None = None,
        seed: int = 0,
        skin_color: Color | None = None,
        hair_color: Color | None = None,
        eye_color: Color | None = None,
        face_indices: Sequence[int] | None = None,
        force: bool = False,
    ) -> DestylizationResult:
        """Detects, restores and pastes back every face in a path, an open file, a PIL image or a uint8 RGB array.

        `aligned` declares that the image is an aligned crop. `eyes` replaces detection with two (x, y) points, first
        the eye on the left of the upright face, or with a list of such pairs, and implies `force`. `face_indices`
        selects among the faces, where 0 is the largest, and `max_faces` keeps the largest of those. Raises
        `NoFaceError` if there is none.

        `face_size` is the side length of each face's `crop`, `restored` and `mask`. `seed` 0 gives the most likely
        face, and any other a plausible alternative. The colors are anything that `PIL.ImageColor` reads. `force`
        restores even a face that is classified as a photograph.
        """
        options = self.resolve_options(
            strength,
            face_size=face_size,
            seed=seed,
            skin_color=skin_color,
            hair_color=hair_color,
            eye_color=eye_color,
            force=parse_force(force) or eyes is not None,
        )
        validate_selection(max_faces, face_indices)
        if aligned and eyes is not None:
            raise FDNNError("aligned and eyes both set the position of the face. Pass only one of them.")
        original = load_image(image)
        opaque, runner = composite_on_white(original), self.make_stage_runner()
        if aligned:
            (crop,) = select_faces([opaque], max_faces, face_indices)
            result = restore_aligned_image(runner, crop, options)
        else:
            detections = self.detect_faces(opaque) if eyes is None else make_detections_from_eyes(eyes, opaque.size)
            if not detections:
                raise NoFaceError(
                    "No face found. If the image is an aligned face crop, use `aligned`; "
                    "otherwise pass the positions of both eyes as `eyes`."
                )
            selected = select_faces(detections, max_faces, face_indices)
            others = [detection for detection in detections if detection not in selected]
            # Pasting onto the original colors keeps every pixel outside the masks exact, even under transparency.
            canvas = opaque if opaque is original else original.convert("RGB")
            faces = restore_detected_faces(runner, opaque, selected, canvas, options, others)
            result = DestylizationResult(canvas, faces)
        if original.mode == "RGBA":
            result.image.putalpha(original.getchannel("A"))
        return result

    def detect_faces(self, image: Image.Image) -> list[Detection]:
        """Returns every face in an RGB image once, largest first."""
        run_verifier = None if self.verifier is None else self._backend.prepare(self.verifier)
        return detect_faces(self._backend.prepare(self.detector), image, self.detector.config.threshold, run_verifier)

    def restore_faces(
        self,
        image: Image.Image,
        detections: Sequence[Detection],
        canvas: Image.Image,
        strength: float | None = None,
        *,
        other_detections: Sequence[Detection] = (),
        **options: Unpack[RestorationKeywords],
    ) -> list[RestoredFace]:
        """Restores the detected faces of an RGB image and pastes them into `canvas`, which may be `image` itself.

        `other_detections` are faces that are neither restored nor covered by a restored neighbor.
        """
        resolved = self.resolve_options(strength, **options)
        return restore_detected_faces(self.make_stage_runner(), image, detections, canvas, resolved, other_detections)

    def restore_crops(
        self, crops: Sequence[Image.Image], strength: float | None = None, **options: Unpack[RestorationKeywords]
    ) -> list[Image.Image]:
        """Restores aligned RGB crops of any size, and returns them at `face_size`."""
        return restore_aligned_crops(self.make_stage_runner(), crops, self.resolve_options(strength, **options))
