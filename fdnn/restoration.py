"""Restoration of the faces in PIL images: cropping, batching and compositing around a `StageRunner`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from PIL import Image

from .face.alignment import TEMPLATE, estimate_similarity_transform, warp_face
from .face.compositing import FaceLayer, compute_blend_alpha, make_face_layer, paste_faces
from .face.context import crop_context
from .face.detection import Detection
from .face.padding import hide_padding
from .io.images import to_float_tensor, to_pil_images
from .options import RestorationOptions
from .stages import MIN_PHOTO_LOGIT, Controls, StageRunner

CropFunction = Callable[[int], Image.Image]  # returns one face's aligned crop at the given size
ContextFunction = Callable[[], Image.Image]  # returns one face's context crop


@dataclass(frozen=True, eq=False)
class RestoredFace(Detection):
    """A face's position in `DestylizationResult.image`, and its aligned crop before and after, at `face_size`."""

    crop: Image.Image
    restored: Image.Image
    mask: Image.Image  # mode "L", aligned with `restored`: what was pasted back
    is_photo: bool  # the classifier's decision. Such a face is left unchanged, unless `force` or `eyes` is given


@dataclass(frozen=True, eq=False)
class DestylizationResult:
    """The upright image at full size with its faces restored, and those faces, largest first."""

    image: Image.Image
    faces: list[RestoredFace]


@dataclass(frozen=True, eq=False)
class GeneratedFace:
    """The networks' input and output for one face, before compositing."""

    crop: Image.Image
    restored: Image.Image
    logits: np.ndarray  # 2 x classes x S x S: the face parser's for `crop` and for `restored`


@dataclass(frozen=True, eq=False)
class _RestoredCrop:
    crop: Image.Image
    restored: Image.Image
    is_photo: bool
    logits: np.ndarray | None = None  # as in `GeneratedFace`. None if they were not requested or the face is unchanged


def restore_detected_faces(
    runner: StageRunner,
    image: Image.Image,
    detections: Sequence[Detection],
    canvas: Image.Image,
    options: RestorationOptions,
    other_detections: Sequence[Detection] = (),
) -> list[RestoredFace]:
    """See `FDNN.restore_faces`."""
    matrices = [estimate_similarity_transform(detection.landmarks) for detection in detections]
    crop_functions = [partial(warp_face, image, matrix) for matrix in matrices]
    context_functions = [partial(crop_context, image, matrix) for matrix in matrices]
    all_landmarks = [detection.landmarks for detection in (*detections, *other_detections)]
    results = _restore_in_batches(runner, crop_functions, options, context_functions, parse=True)
    faces, layers = [], []
    for index, (detection, result) in enumerate(zip(detections, results, strict=True)):
        landmarks = detection.landmarks
        if result.logits is None:
            mask = Image.new("L", result.crop.size)
        else:
            face = GeneratedFace(result.crop, result.restored, result.logits)
            neighbor_landmarks = all_landmarks[:index] + all_landmarks[index + 1 :]
            layer = compose_face_layer(face, landmarks, image.size, neighbor_landmarks, options)
            layers.append(layer)
            mask = layer.mask
        crop, restored = (hide_padding(x, landmarks, image.size) for x in (result.crop, result.restored))
        faces.append(RestoredFace(detection.box, landmarks, detection.score, crop, restored, mask, result.is_photo))
    paste_faces(canvas, layers)  # after the last crop, since `canvas` may be `image`
    return faces


def restore_aligned_image(runner: StageRunner, image: Image.Image, options: RestorationOptions) -> DestylizationResult:
    """Restores an RGB image that is an aligned crop. All of it is replaced, so the mask is uniform."""
    (result,) = _restore_in_batches(runner, [partial(_resize_crop, image)], options)
    alpha = compute_blend_alpha(result.crop, result.restored)
    box, mask = (
        (0.0, 0.0, float(image.width), float(image.height)),
        Image.new("L", result.crop.size, round(255 * alpha)),
    )
    face = RestoredFace(box, TEMPLATE * image.size, 1.0, result.crop, result.restored, mask, result.is_photo)
    resized = result.restored.resize(image.size, Image.Resampling.LANCZOS)
    return DestylizationResult(Image.blend(image, resized, alpha), [face])


def restore_aligned_crops(
    runner: StageRunner, crops: Sequence[Image.Image], options: RestorationOptions
) -> list[Image.Image]:
    crop_functions = [partial(_resize_crop, crop) for crop in crops]
    return [result.restored for result in _restore_in_batches(runner, crop_functions, options)]


@torch.inference_mode()
def classify_faces(
    runner: StageRunner, crops: Sequence[Image.Image], context_functions: Sequence[ContextFunction]
) -> list[bool]:
    """Returns which aligned crops of `runner.image_size` are photographs. `context_functions` may be empty."""
    if not (context_functions and runner.accepts_contexts):
        return runner.classify_photos(to_float_tensor(crops)).tolist()
    logits = runner.compute_photo_logits(to_float_tensor(crops))
    is_photo = logits >= MIN_PHOTO_LOGIT
    if indices := is_photo.nonzero()[:, 0].tolist():
        context_logits = runner.compute_photo_logits(to_float_tensor(context_functions[i]() for i in indices))
        is_photo[indices] = runner.select_photos(logits[indices], context_logits)
    return is_photo.tolist()


@torch.inference_mode()
def generate_parsed_faces(
    runner: StageRunner, crops: Sequence[Image.Image], options: RestorationOptions
) -> list[GeneratedFace]:
    """Restores and parses one batch of aligned crops of `runner.image_size`, even if they are photographs."""
    image, restored = to_float_tensor(crops), _generate_faces(runner, crops, options)
    restored_image = to_float_tensor(_resize_crop(face, runner.face_parser.config.image_size) for face in restored)
    logits = np.stack([runner.parse_faces(x).float().cpu().numpy() for x in (image, restored_image)], 1)
    return list(map(GeneratedFace, crops, restored, logits))


def compose_face_layer(
    face: GeneratedFace,
    landmarks: np.ndarray,
    image_size: tuple[int, int],
    neighbor_landmarks: Sequence[np.ndarray],
    options: RestorationOptions,
) -> FaceLayer:
    return make_face_layer(
        landmarks,
        image_size,
        face.crop,
        face.restored,
        *face.logits,
        neighbor_landmarks=neighbor_landmarks,
        keep_skin_color="skin_color" in options.colors,
        keep_hair_color="hair_color" in options.colors,
    )


def select_face_size(runner: StageRunner, face_size: int, scale: float) -> int:
    """Returns the size at which to generate a face whose crop spans `scale` pixels: upscaling beyond it is wasted."""
    size = runner.generated_size
    while size < scale:
        size *= 2
    return min(size, face_size)


def _restore_in_batches(
    runner: StageRunner,
    crop_functions: Sequence[CropFunction],
    options: RestorationOptions,
    context_functions: Sequence[ContextFunction] = (),
    parse: bool = False,
) -> Iterator[_RestoredCrop]:
    """It is lazy, so that only one batch's tensors exist at a time."""
    for start in range(0, len(crop_functions), runner.batch_size):
        batch = slice(start, start + runner.batch_size)
        yield from _restore_batch(runner, crop_functions[batch], options, context_functions[batch], parse)


@torch.inference_mode()
def _restore_batch(
    runner: StageRunner,
    crop_functions: Sequence[CropFunction],
    options: RestorationOptions,
    context_functions: Sequence[ContextFunction],
    parse: bool,
) -> list[_RestoredCrop]:
    crops = inputs = [make_crop(runner.image_size) for make_crop in crop_functions]
    if options.face_size != runner.image_size:  # cropped again, to keep the image's detail
        crops = [make_crop(options.face_size) for make_crop in crop_functions]
    is_photo = classify_faces(runner, inputs, context_functions)
    indices = [index for index in range(len(crops)) if options.force or not is_photo[index]]
    selected, results = [inputs[index] for index in indices], {}
    if indices and parse:
        for index, face in zip(indices, generate_parsed_faces(runner, selected, options), strict=True):
            results[index] = _RestoredCrop(crops[index], face.restored, is_photo[index], face.logits)
    elif indices:
        for index, restored in zip(indices, _generate_faces(runner, selected, options), strict=True):
            results[index] = _RestoredCrop(crops[index], restored, is_photo[index])
    return [results.get(index) or _RestoredCrop(crop, crop.copy(), True) for index, crop in enumerate(crops)]


def _generate_faces(
    runner: StageRunner, crops: Sequence[Image.Image], options: RestorationOptions
) -> list[Image.Image]:
    controls = Controls.from_options(options, 1)
    return to_pil_images(runner.generate_faces(to_float_tensor(crops), controls, options.face_size))


def _resize_crop(crop: Image.Image, size: int) -> Image.Image:
    return crop.resize((size, size), Image.Resampling.LANCZOS)
