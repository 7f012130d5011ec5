"""The demo's computations, independent of Gradio."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from PIL import Image

from ..errors import FDNNError
from ..face.detection import Detection, make_detections_from_eyes
from ..io.images import composite_on_white, make_image_grid, to_float_tensor
from ..options import VARIANTS
from ..pipeline import FDNN, DestylizationResult, RestoredFace
from ..styles.procedural import STYLES
from ..styles.registry import stylize_image
from ..styles.rng import Rng

MAX_FACES = 8
LIVE_FACE_SIZE, ROUND_TRIP_FACE_SIZE = 256, 512

type DeviceDecorator = Callable[[Callable[..., Any]], Callable[..., Any]]


@dataclass(frozen=True)
class FaceEdits:
    """A user's changes to the faces of one image. Indices count the detected faces, then those of `added_eyes`."""

    disabled_indices: tuple[int, ...] = ()
    added_eyes: tuple[Any, ...] = ()  # pairs of (x, y) points
    force: bool = False


@dataclass(frozen=True)
class EditedFace:
    """`face` is a `RestoredFace` if `status` is "restored" or "photo". "skipped" is for a face beyond MAX_FACES."""

    index: int
    face: Detection
    status: Literal["restored", "photo", "disabled", "skipped"]


def restore_edited_faces(
    model: FDNN, image: Image.Image, edits: FaceEdits, **options: Any
) -> tuple[Image.Image, list[EditedFace]]:
    """Returns the restored image and its faces. An added face is always restored, and replaces any that it lies on."""
    model.validate_options(**options)
    opaque, canvas = composite_on_white(image), image.convert("RGB")
    detections = dict(enumerate(model.detect_faces(opaque)))
    detected_count = len(detections)
    for index, eyes in enumerate(edits.added_eyes, detected_count):
        added = make_detections_from_eyes(eyes, image.size)[0]
        x, y = added.landmarks.mean(0)
        detections = {i: d for i, d in detections.items() if not (d.box[0] < x < d.box[2] and d.box[1] < y < d.box[3])}
        detections[index] = added
    enabled_indices = sorted(detections.keys() - edits.disabled_indices, key=lambda i: (i < detected_count, i))
    faces = {i: EditedFace(i, d, "skipped" if i in enabled_indices else "disabled") for i, d in detections.items()}
    for force in (False, True):
        if indices := [i for i in enabled_indices[:MAX_FACES] if (edits.force or i >= detected_count) == force]:
            selected, others = [detections[i] for i in indices], [d for i, d in detections.items() if i not in indices]
            restored = model.restore_faces(opaque, selected, canvas, other_detections=others, force=force, **options)
            for index, face in zip(indices, restored, strict=True):
                faces[index] = EditedFace(index, face, "photo" if face.is_photo and not force else "restored")
    if image.mode == "RGBA":
        canvas.putalpha(image.getchannel("A"))
    return canvas, list(faces.values())


class DemoService:
    """`device_decorator`, such as ZeroGPU's `spaces.GPU`, wraps the only function that runs `model`.

    `live_model` runs without that decorator, so it must be on the CPU if there is one. It defaults to the fast
    variant of `model`.
    """

    def __init__(
        self, model: FDNN, device_decorator: DeviceDecorator | None = None, live_model: FDNN | None = None
    ) -> None:
        models = {"quality": model, "fast": model.to_variant("fast")}  # they share their networks
        self.model, self.live_model = model, models["fast"] if live_model is None else live_model

        def call_model(function: Callable[..., Any], variant: str, args: tuple[Any, ...], options: Any) -> Any:
            try:
                return function(models[variant], *args, **options)
            except FDNNError as error:
                return error  # an exception raised in ZeroGPU's worker process would lose its class

        self._call_model = device_decorator(call_model) if device_decorator else call_model

    def run_model[Result](self, function: Callable[..., Result], variant: str, *args: Any, **options: Any) -> Result:
        """Calls `function(model, *args, **options)` on the device, with that `variant` of the model."""
        if variant not in VARIANTS:
            raise FDNNError(f"variant must be {' or '.join(VARIANTS)}, not {variant!r}.")
        result = self._call_model(function, variant, args, options)
        if isinstance(result, FDNNError):
            raise result
        return result

    def destylize(self, image: Image.Image, variant: str = "quality", **options: Any) -> DestylizationResult:
        """`FDNN.destylize` with the same `options`, on at most MAX_FACES faces."""
        return self.run_model(FDNN.destylize, variant, image, max_faces=MAX_FACES, **options)

    def run_round_trip(self, image: Image.Image, style_name: str) -> list[Image.Image]:
        return self.run_model(compute_round_trip, "quality", image, style_name, ROUND_TRIP_FACE_SIZE)

    def process_live_frame(self, frame: Image.Image, style_name: str) -> tuple[Image.Image, list[RestoredFace]]:
        """Returns a round trip side by side; or, if `style_name` is not a style, the restored frame and its faces."""
        if style_name not in STYLES:
            result = self.live_model.destylize(frame, max_faces=MAX_FACES)
            return result.image, result.faces
        faces = compute_round_trip(self.live_model, frame, style_name, LIVE_FACE_SIZE)
        return make_image_grid([to_float_tensor(faces)]), []


def compute_round_trip(model: FDNN, image: Image.Image, style_name: str, size: int) -> list[Image.Image]:
    """Returns the largest face's crop, that crop stylized, and the face restored from the stylized crop, at `size`."""
    crop = model.destylize(image, max_faces=1, face_size=size).faces[0].crop
    generator_input = crop.resize((model.image_size, model.image_size), Image.Resampling.LANCZOS)
    stylized = stylize_image(generator_input, STYLES[style_name], Rng("demo"))  # the same parameters in every frame
    (recovered,) = model.restore_crops([stylized], face_size=size, force=True)
    return [crop, stylized.resize(crop.size, Image.Resampling.LANCZOS), recovered]
