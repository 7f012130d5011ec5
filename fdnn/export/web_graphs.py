"""The ONNX graphs of the browser page, which are traces of `face` and `stages`.

The page passes an image as `pixels`, H x W x 4 uint8, and a face as the 7 x 2 values of `FaceGeometry.to_array`.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..face import detection
from ..face.alignment import TEMPLATE, UNIT_SQUARE, compute_valid_mask, estimate_similarity_transform
from ..face.compositing import compute_face_masks, convert_difference_to_alpha, plan_paste
from ..face.context import CONTEXT_SIZE, compute_context_matrix
from ..face.fields import FIELD_SIZE
from ..face.geometry import FaceGeometry
from ..face.hints import COLOR_NAMES
from ..face.lighting import compute_correction
from ..models.detector import STRIDE
from ..models.face_parser import FaceClass
from ..pipeline import FDNN
from ..stages import MIN_PHOTO_LOGIT, Controls
from .array_tracing import TracedArray
from .graph_builder import GraphBuilder
from .web_networks import CallTracer, export_network
from .web_resampling import (
    convert_to_pixels,
    convert_to_planes,
    get_image_size,
    resize_image,
    resize_square,
    sample_affine,
    warp_face,
)

NEIGHBOR_COUNT = 8  # a face's mask excludes this many of the nearest other faces


def export_graphs(model: FDNN) -> dict[str, bytes]:
    """Returns the content of each graph (.onnx) and of each network's weights (.bin), by file name."""
    model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    files, networks = {}, {}
    for name, network in model.get_components().items():
        networks[name], files[f"{name}.bin"] = export_network(network, f"{name}.bin")
    fast_model = model.to_variant("fast")
    definitions: dict[str, Callable[[GraphBuilder], None]] = {
        "resize": define_resize,
        "propose": define_propose,
        "bound": define_bound,
        "locate": define_locate,
        "refine": define_refine,
        "select": partial(define_select, model.detector.config.threshold),
        "crop": partial(define_crop, model),
        "generate_fast": partial(define_generate, fast_model, False),
        "generate_quality": partial(define_generate, model, False),
        "blend_fast": partial(define_blend, fast_model),
        "blend_quality": partial(define_blend, model),
    }
    if model.verifier is not None:
        definitions["verify"] = define_verify
    if model.make_stage_runner().accepts_contexts:
        definitions["context"] = partial(define_context, model)
    if model.make_stage_runner().accepts_colors:  # a graph of its own, since it runs the generator twice
        definitions["generate_colors"] = partial(define_generate, model, True)
    for name, define_graph in definitions.items():
        define_graph(builder := GraphBuilder(networks))
        files[f"{name}.onnx"] = builder.build_model().SerializeToString()
    return files


def define_resize(builder: GraphBuilder) -> None:
    """Downsamples `pixels` to `size`, for the detector's pyramid."""
    resized = resize_image(_add_pixels(builder), _add_array(builder, "size", 2), "linear")
    builder.add_output("resized", resized.name, np.uint8)


def define_propose(builder: GraphBuilder) -> None:
    """Returns the score and the face at every anchor point of a tile."""
    scores, faces = _run_detector(convert_to_planes(_add_pixels(builder)) / 255)
    _add_outputs(builder, scores=scores, faces=faces)


def define_bound(builder: GraphBuilder) -> None:
    """Returns the highest score that refinement can give each proposal."""
    scores, sizes = _add_array(builder, "scores", None), _add_array(builder, "sizes", None)
    _add_outputs(builder, max_scores=detection.compute_max_scores(scores, sizes, _add_array(builder, "image_size", 2)))


def define_locate(builder: GraphBuilder) -> None:
    """Returns the matrix of a proposal's upright crop."""
    face = FaceGeometry.from_array(_add_array(builder, "face", 7, 2))
    _add_outputs(builder, matrix=detection.compute_crop_matrix(face))


def define_refine(builder: GraphBuilder) -> None:
    """Refines one proposal."""
    crop, matrix, image_size = _add_upright_crop(builder)
    anchor_scores, anchors = _run_detector(np.concatenate([crop, crop[..., ::-1]]))
    score = _add_array(builder, "score", 1)
    score, face = detection.combine_anchors(score, [matrix], anchor_scores, FaceGeometry.from_array(anchors))
    score = detection.discount_small_faces(score, face.box_size.mean(-1), image_size)
    _add_outputs(builder, refined_score=score, refined_face=face.to_array())


def define_verify(builder: GraphBuilder) -> None:
    """Rescores one candidate."""
    crop, _, _ = _add_upright_crop(builder)
    (name,) = builder.inline_graph(builder.callees["verifier"], crop.name)
    logits: Any = TracedArray(builder, name, np.ones(1))
    _add_outputs(builder, verified_score=detection.combine_scores(_add_array(builder, "score", 1), logits))


def define_select(threshold: float, builder: GraphBuilder) -> None:
    """Returns 1 for each candidate that is a face."""
    scores, sizes = _add_array(builder, "scores", None), _add_array(builder, "sizes", None)
    _add_outputs(builder, is_selected=detection.select_candidates(scores, sizes, threshold))


def define_crop(model: FDNN, builder: GraphBuilder) -> None:
    """Aligns a face, and classifies it. If it also returns `logit`, the `context` graph must confirm `is_photo`."""
    affine_matrix = estimate_similarity_transform(_add_array(builder, "landmarks", *TEMPLATE.shape))
    image = warp_face(_add_pixels(builder), affine_matrix, model.image_size)
    runner = model.make_stage_runner(tracer := CallTracer())

    def classify_face(inputs: dict[str, Tensor]) -> tuple[Tensor, ...]:
        if not runner.accepts_contexts:
            return (runner.classify_photos(inputs["image"]).float(),)
        logit = runner.compute_photo_logits(inputs["image"])
        return (logit >= MIN_PHOTO_LOGIT).float(), logit

    outputs = builder.inline_graph(tracer.trace_calls(classify_face, {"image": image.example}), image.name)
    for name, value in zip(["is_photo", "logit"], outputs, strict=False):
        builder.add_output(name, value)
    _add_outputs(builder, image=image)


def define_context(model: FDNN, builder: GraphBuilder) -> None:
    """Classifies a face by its `logit` from the `crop` graph, and by its context crop."""
    affine_matrix = estimate_similarity_transform(_add_array(builder, "landmarks", *TEMPLATE.shape))
    pixels, logit = _add_pixels(builder), _add_array(builder, "logit", 1)
    context = warp_face(pixels, compute_context_matrix(affine_matrix, get_image_size(pixels)), CONTEXT_SIZE)
    runner = model.make_stage_runner(tracer := CallTracer())

    def classify_face(inputs: dict[str, Tensor]) -> Tensor:
        return runner.select_photos(inputs["logit"], runner.compute_photo_logits(inputs["context"])).float()

    graph = tracer.trace_calls(classify_face, {"logit": logit.example, "context": context.example})
    builder.add_output("is_photo", *builder.inline_graph(graph, logit.name, context.name))


def define_generate(model: FDNN, has_colors: bool, builder: GraphBuilder) -> None:
    """Restores an aligned face, and parses it before and after. It has an input for each option of `model`."""
    tracer, face_size = CallTracer(), model.face_size
    runner = model.make_stage_runner(tracer)
    examples: dict[str, np.ndarray] = {"image": np.zeros((1, 3, model.image_size, model.image_size), np.float32)}
    if model.default_strength is not None:
        examples["strength"] = np.ones(1, np.float32)
    if runner.accepts_seed(face_size):
        examples["seed"] = np.ones(1, np.int64)
    if has_colors:
        examples["colors"] = np.ones((len(COLOR_NAMES), 3), np.float32)

    def generate_face(inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        controls = Controls(inputs.get("strength"), inputs.get("seed", 0), inputs.get("colors"))
        restored = runner.generate_faces(inputs["image"], controls, face_size).clamp(0, 1)
        return restored, runner.parse_faces(inputs["image"]), runner.parse_faces(restored)

    names = [builder.add_input(name, value.dtype, value.shape) for name, value in examples.items()]
    outputs = builder.inline_graph(tracer.trace_calls(generate_face, examples), *names)
    for name, value in zip(["restored", "crop_logits", "restored_logits"], outputs, strict=True):
        builder.add_output(name, value)


def define_blend(model: FDNN, builder: GraphBuilder) -> None:
    """Returns `layer`, the relit head as RGBA pixels in the image's orientation, and the corners to draw it between."""
    size, image_size = model.face_size, _add_array(builder, "image_size", 2)
    crop = 255 * _add_array(builder, "image", 1, 3, model.image_size, model.image_size)[0]
    restored = 255 * _add_array(builder, "restored", 1, 3, size, size)[0]
    logits_shape = 1, len(FaceClass), *[model.face_parser.config.image_size] * 2
    crop_logits, restored_logits = (
        _add_array(builder, x, *logits_shape)[0] for x in ("crop_logits", "restored_logits")
    )
    landmarks = _add_array(builder, "landmarks", *TEMPLATE.shape)
    neighbors = _add_array(builder, "neighbor_landmarks", NEIGHBOR_COUNT, *TEMPLATE.shape)
    keep_skin_color, keep_hair_color, _ = _add_array(builder, "colors", len(COLOR_NAMES), 3).min(1) >= 0

    affine_matrix, masks = compute_face_masks(landmarks, image_size, crop_logits, restored_logits, neighbors)
    crop_field, restored_field = (resize_square(x, FIELD_SIZE, Image.Resampling.BOX) for x in (crop, restored))
    gain, offset = compute_correction(crop_field, restored_field, masks, keep_skin_color, keep_hair_color)
    difference = np.abs(crop - resize_square(restored, model.image_size, Image.Resampling.BOX))
    alpha = 255 * convert_difference_to_alpha(difference) * masks.alpha
    gain, offset, alpha = (resize_square(x, size, Image.Resampling.BILINEAR) for x in (gain, offset, alpha))

    corners, source_size, rotated_size, matrix = plan_paste(affine_matrix, size, UNIT_SQUARE, image_size)
    source_size = np.stack([source_size, source_size])
    colors = resize_image((gain * restored + offset).clip(0, 255)[None], source_size, "cubic", is_planar=True)
    alpha = resize_image(alpha[None, None], source_size, "linear", is_planar=True)
    colors = sample_affine(colors, matrix, rotated_size, "cubic", "border")
    alpha = sample_affine(alpha, matrix, rotated_size, "linear", "zeros")
    builder.add_output("layer", convert_to_pixels(np.concatenate([colors, alpha], 1)), np.uint8)
    _add_outputs(builder, corners=corners)


def _add_array(builder: GraphBuilder, name: str, *shape: int | None) -> Any:
    return TracedArray.from_input(builder, name, *shape)


def _add_pixels(builder: GraphBuilder) -> Any:
    """Returns 1 x H x W x 4 uint8."""
    return TracedArray.from_input(builder, "pixels", None, None, 4, dtype=np.uint8)[None]


def _add_upright_crop(builder: GraphBuilder) -> tuple[Any, Any, Any]:
    """Returns a crop, and its inputs `matrix` and `image_size`. `pixels` is any level of that image's pyramid."""
    pixels, matrix = _add_pixels(builder), _add_array(builder, "matrix", 2, 3)
    image_size = _add_array(builder, "image_size", 2)
    level_scale = get_image_size(pixels) / image_size
    crop = warp_face(pixels, matrix * level_scale[:, None], detection.REFINEMENT_CROP_SIZE)
    is_valid = compute_valid_mask(matrix, image_size, detection.REFINEMENT_CROP_SIZE)
    return np.where(is_valid, crop, detection.PADDING_VALUE / 255), matrix, image_size


def _add_outputs(builder: GraphBuilder, **arrays: Any) -> None:
    for name, array in arrays.items():
        builder.add_output(name, array.astype(np.float32).name)


def _run_detector(images: Any) -> tuple[Any, Any]:
    """Returns N x C scores and N x C x 7 x 2 faces."""
    builder, shape = images.builder, (len(images), (images.shape[2] // STRIDE) * (images.shape[3] // STRIDE))
    logits, geometry = builder.inline_graph(builder.callees["detector"], images.name)
    scores = TracedArray(builder, builder.add_node("Sigmoid", logits), np.ones(shape))
    return scores, TracedArray(builder, geometry, np.ones((*shape, 7, 2)))
