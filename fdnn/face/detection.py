"""Face detection: proposals from an image pyramid, refinement on an upright crop of each, and verification."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, product

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import FDNNError
from ..io.images import to_float_tensor
from ..models.verifier import CROP_SIZE
from .alignment import (
    TEMPLATE,
    TEMPLATE_BOX,
    compute_valid_mask,
    estimate_similarity_transform,
    get_scale,
    transform_points,
    warp_face,
)
from .geometry import FaceGeometry

# Longer sides of the pyramid's levels. The network detects faces from 15 pixels, so the first level has half the
# image's size, but at least this many pixels. The last two levels hold close-ups.
MIN_FIRST_LEVEL_SIZE, LEVEL_RATIO, LAST_LEVEL_SIZES = 384, 3, (160, 64)
# If no face is found, a retry searches levels between those above, and verifies candidates from a lower score.
RETRY_LEVEL_SIZES, MIN_RETRY_SCORE = (256, 104, 40), 0.1
RETRY_SCORE_THRESHOLD = 0.7  # above the usual one, since a second search adds false positives
MAX_COARSE_LEVEL_SIZE = 576  # only the levels up to this size decide whether the image is rotated
# Tiles bound the network's memory. A face that is larger than their overlap is detected at the next level.
TILE_SIZE, TILE_OVERLAP = 768, 64
PADDING_VALUE = 128  # the gray beyond the image. The network is not trained on the streaks of edge padding
MIN_FACE_SIZE = 24  # in pixels
ISOLATED_SCORE_THRESHOLD = 0.8  # see `select_candidates`
HIGH_SCORE_THRESHOLD = 0.9  # if no face reaches it, the image may be rotated by quarter turns
SMALL_FACE_FRACTION = 1 / 16  # of the square root of the image's area
MAX_DISCOUNT_FACTOR = 1.5
REFINEMENT_BATCH_SIZE = 32
REFINEMENT_CROP_SIZE = CROP_SIZE
REFINEMENT_CROP_SCALE = 1.1  # relative to the aligned crop
MIN_CROP_OVERSAMPLING = 1.2  # source pixels per pixel of the refinement crop
NMS_DISTANCE = 0.4  # between centers, relative to the larger box
MIN_VERIFIED_SCORE, MAX_VERIFIED_SCORE = 0.2, 0.97  # see `verify_candidates`
DETECTOR_WEIGHT, VERIFIER_BIAS = 0.5, -0.75  # see `combine_scores`

# Maps N x 3 x H x W float32 on the CPU to the outputs of `FaceDetector.forward`, on any device.
DetectorFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
VerifierFunction = Callable[[Tensor], Tensor]  # the same for `FaceVerifier.forward`
ScoredFaces = tuple[np.ndarray, FaceGeometry[np.ndarray]]
EyePair = Sequence[Sequence[float]]  # two (x, y) points, first the eye on the left of the upright face
Eyes = EyePair | Sequence[EyePair] | np.ndarray


@dataclass(frozen=True, eq=False)
class Detection:
    """A box (x0, y0, x1, y1), 5 x 2 landmarks in the order that they have on the upright face, and a score."""

    box: tuple[float, float, float, float]
    landmarks: np.ndarray
    score: float


def make_detections_from_eyes(eyes: Eyes, image_size: tuple[int, int]) -> list[Detection]:
    """Returns the template face at each pair of eye positions, largest first."""
    try:
        points = np.array(eyes, float)
    except (TypeError, ValueError):
        points = np.empty(0)
    is_valid = points.size and points.ndim <= 3 and points.shape[-2:] == (2, 2)
    if not (is_valid and ((points >= 0) & (points <= image_size)).all()):
        raise FDNNError(
            f"eyes must be two points ((x0, y0), (x1, y1)) inside the {image_size[0]} x {image_size[1]} image, "
            f"or a list of such pairs, not {eyes!r}."
        )
    pairs = points.reshape(-1, 2, 2)
    eye_distances, midpoints = np.linalg.norm(pairs[:, 0] - pairs[:, 1], axis=1), pairs.mean(1)
    if eye_distances.min() < 2:
        raise FDNNError(f"The two eyes are the same point: eyes={eyes!r}. Pass the center of each eye.")
    distances = np.linalg.norm(midpoints[:, None] - midpoints, axis=2)
    if (distances < 0.5 * np.minimum.outer(eye_distances, eye_distances)).sum() > len(pairs):
        raise FDNNError(f"Two pairs are on the same face: eyes={eyes!r}. Pass each face once.")
    detections = []
    for affine_matrix in map(estimate_similarity_transform, pairs):
        box = _compute_clipped_box(transform_points(affine_matrix, TEMPLATE_BOX), image_size)
        detections.append(Detection(box, transform_points(affine_matrix, TEMPLATE), 1.0))
    return _sort_by_area(detections)


@torch.inference_mode()
def detect_faces(
    run_detector: DetectorFunction, image: Image.Image, threshold: float, run_verifier: VerifierFunction | None = None
) -> list[Detection]:
    """Returns every face in an RGB image once, largest first. The time is linear in the image's area.

    `threshold` is that of the detector's config.
    """
    pyramid, min_score = build_pyramid(image), threshold if run_verifier is None else MIN_VERIFIED_SCORE
    scores, faces = find_candidates(run_detector, pyramid, 0, min_score)
    if scores.max(initial=0) < HIGH_SCORE_THRESHOLD:
        coarse = [image, *(level for level in pyramid[1:] if max(level.size) <= MAX_COARSE_LEVEL_SIZE)]
        best_scores = [find_candidates(run_detector, coarse, turns, threshold)[0].max(initial=0) for turns in (1, 2, 3)]
        if max(best_scores) >= HIGH_SCORE_THRESHOLD:  # three more passes would add false positives otherwise
            scores, faces = find_candidates(run_detector, pyramid, 1 + int(np.argmax(best_scores)), min_score)
    if run_verifier is not None:
        scores, faces = verify_candidates(run_verifier, pyramid, scores, faces, min_score)
        if scores.max(initial=0) < threshold:
            pyramid = build_pyramid(image, RETRY_LEVEL_SIZES)
            scores, faces = find_candidates(run_detector, pyramid, 0, MIN_RETRY_SCORE)
            scores, faces = verify_candidates(run_verifier, pyramid, scores, faces, MIN_RETRY_SCORE)
            threshold = max(threshold, RETRY_SCORE_THRESHOLD)
    detections = [
        Detection(_compute_clipped_box(compute_corners(faces[i]), image.size), faces.landmarks[i], float(scores[i]))
        for i in np.flatnonzero(select_candidates(scores, faces.box_size.mean(-1), threshold))
    ]
    return _sort_by_area(detections)


def find_candidates(
    run_detector: DetectorFunction, pyramid: Sequence[Image.Image], quarter_turns: int, threshold: float
) -> ScoredFaces:
    """Returns the faces that may reach `threshold` in the rotated image, by descending score, in unrotated pixels."""
    scores, faces = _generate_proposals(run_detector, pyramid, quarter_turns, threshold)
    is_viable = compute_max_scores(scores, faces.box_size.mean(-1), pyramid[0].size) >= threshold
    scores, faces = scores[is_viable], faces[is_viable]
    if not len(scores):
        return scores, faces
    batches = [slice(start, start + REFINEMENT_BATCH_SIZE) for start in range(0, len(scores), REFINEMENT_BATCH_SIZE)]
    refined = [refine_proposals(run_detector, pyramid, scores[batch], faces[batch]) for batch in batches]
    scores, faces = _concatenate_results(refined)
    return _suppress_overlaps(discount_small_faces(scores, faces.box_size.mean(-1), pyramid[0].size), faces)


def verify_candidates(
    run_verifier: VerifierFunction,
    pyramid: Sequence[Image.Image],
    scores: np.ndarray,
    faces: FaceGeometry[np.ndarray],
    min_score: float,
) -> ScoredFaces:
    """Rescores the candidates from `min_score` to `MAX_VERIFIED_SCORE`. Returns all candidates, by descending score."""
    scores, indices = scores.copy(), np.flatnonzero((scores >= min_score) & (scores < MAX_VERIFIED_SCORE))
    for batch in map(list, batched(indices.tolist(), REFINEMENT_BATCH_SIZE)):
        crops = [crop_from_pyramid(pyramid, compute_crop_matrix(faces[index])) for index in batch]
        scores[batch] = combine_scores(scores[batch], run_verifier(to_float_tensor(crops)).cpu().numpy())
    order = np.argsort(-scores, kind="stable")
    return scores[order], faces[order]


def combine_scores(scores: np.ndarray, verifier_logits: np.ndarray) -> np.ndarray:
    """Returns the sigmoid of `verifier_logits + DETECTOR_WEIGHT * logit(scores) + VERIFIER_BIAS`."""
    inverse_odds: np.ndarray = np.exp(-VERIFIER_BIAS - verifier_logits) * (1 / scores - 1) ** DETECTOR_WEIGHT
    return 1 / (1 + inverse_odds)


def discount_small_faces(scores: np.ndarray, sizes: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Scales up `1 - scores`: the smaller a face is in its image, the more positions can be false positives."""
    factor = (SMALL_FACE_FRACTION * math.prod(image_size) ** 0.5 / sizes) ** 0.5
    return 1 - (1 - scores) * np.clip(factor, 1, MAX_DISCOUNT_FACTOR)


def compute_max_scores(scores: np.ndarray, sizes: np.ndarray, image_size: tuple[int, int]) -> np.ndarray:
    """Returns the score that each proposal would have after a refinement score of 1."""
    return discount_small_faces(np.sqrt(scores), sizes, image_size)


def select_candidates(scores: np.ndarray, sizes: np.ndarray, threshold: float) -> np.ndarray:
    """Returns a boolean mask for descending `scores`.

    A face below `ISOLATED_SCORE_THRESHOLD` must be the best one, as in a portrait, or have about the size of one that
    reaches it, as in a group.
    """
    ratios: np.ndarray = sizes[:, None] / sizes[scores >= ISOLATED_SCORE_THRESHOLD]
    is_similar = (ratios > 0.5) & (ratios < 2)
    return (is_similar.any(1) | (scores >= scores[:1])) & (scores >= threshold)


def _sort_by_area(detections: Sequence[Detection]) -> list[Detection]:
    return sorted(detections, key=lambda face: -(face.box[2] - face.box[0]) * (face.box[3] - face.box[1]))


def _run_network(run_detector: DetectorFunction, images: Sequence[Image.Image]) -> ScoredFaces:
    """Returns the score and geometry at every anchor point of images of one size, N x C."""
    logits, geometry = run_detector(to_float_tensor(images))
    return logits.sigmoid().cpu().numpy(), FaceGeometry.from_array(geometry.cpu().numpy())


def _concatenate_results(results: Sequence[ScoredFaces]) -> ScoredFaces:
    scores, faces = zip(*results, strict=True)
    return np.concatenate(scores), FaceGeometry.concatenate(faces)


def _generate_proposals(
    run_detector: DetectorFunction, pyramid: Sequence[Image.Image], quarter_turns: int, threshold: float
) -> ScoredFaces:
    image_size, results = pyramid[0].size, []
    for level in pyramid[1:]:
        rotated = level.rotate(90 * quarter_turns, expand=True)
        for tile, origin in _split_into_tiles(rotated):
            scores, faces = _run_network(run_detector, [tile])
            selected = scores >= threshold**2  # the final score is the geometric mean of both stages' scores
            faces = faces[selected]
            landmarks, box_center = (
                _undo_quarter_turns((points.astype(float) + origin) / rotated.size, quarter_turns) * image_size
                for points in (faces.landmarks, faces.box_center)
            )
            box_size = faces.box_size.astype(float) * (max(image_size) / max(level.size))
            results.append((scores[selected], FaceGeometry(landmarks, box_center, box_size)))
    scores, faces = _concatenate_results(results)
    large_enough = faces.box_size.mean(-1) >= MIN_FACE_SIZE
    return _suppress_overlaps(scores[large_enough], faces[large_enough])


def _split_into_tiles(image: Image.Image) -> Iterator[tuple[Image.Image, tuple[int, int]]]:
    """Pads `image` to multiples of 32. Yields overlapping tiles, each with the position of its origin in `image`."""
    left, top = -image.width % 32 // 2, -image.height % 32 // 2
    border = left, top, -image.width % 32 - left, -image.height % 32 - top
    padded = ImageOps.expand(image, border, (PADDING_VALUE,) * 3)
    starts = (range(0, max(1, length - TILE_OVERLAP), TILE_SIZE - TILE_OVERLAP) for length in padded.size)
    for x, y in product(*starts):
        box = x, y, min(x + TILE_SIZE, padded.width), min(y + TILE_SIZE, padded.height)
        yield padded.crop(box), (x - left, y - top)


def _undo_quarter_turns(points: np.ndarray, quarter_turns: int) -> np.ndarray:
    for _ in range(quarter_turns):
        points = np.stack([1 - points[..., 1], points[..., 0]], -1)
    return points


def refine_proposals(
    run_detector: DetectorFunction, pyramid: Sequence[Image.Image], scores: np.ndarray, faces: FaceGeometry[np.ndarray]
) -> ScoredFaces:
    """Recomputes scores and geometry from an upright crop of each proposal and from its horizontal flip."""
    matrices = [compute_crop_matrix(faces[i]) for i in range(len(faces))]
    crops = [crop_from_pyramid(pyramid, matrix) for matrix in matrices]
    return combine_anchors(scores, matrices, *_run_network(run_detector, [*crops, *map(ImageOps.mirror, crops)]))


def combine_anchors(
    scores: np.ndarray, matrices: Sequence[np.ndarray], anchor_scores: np.ndarray, anchors: FaceGeometry[np.ndarray]
) -> ScoredFaces:
    """Merges the network's output for the N crops at `matrices`, and for their N flips, into one face per crop."""
    count, size = len(matrices), REFINEMENT_CROP_SIZE
    anchors = FaceGeometry.concatenate([anchors[:count], anchors[count:].flip(size)])
    # Only anchors that predict the central face count: a neighboring face has its own proposal.
    anchor_scores = anchor_scores * (np.linalg.norm(anchors.box_center - size / 2, axis=-1) < 0.2 * size)
    anchor_scores = anchor_scores * (anchors.box_size.mean(-1) > 0.3 * size)
    weights = np.concatenate(np.split(anchor_scores.astype(float), 2), 1) ** 4 + 1e-30  # N x 2C
    predictions = np.concatenate(np.split(anchors.to_array(), 2), 1)  # N x 2C x 7 x 2
    averaged = FaceGeometry.from_array(np.einsum("nc,ncpx->npx", weights / weights.sum(1, keepdims=True), predictions))
    refined = [averaged[i : i + 1].transform(matrix / (size, size, 1)) for i, matrix in enumerate(matrices)]
    return np.sqrt(scores * anchor_scores.max(1).reshape(2, count).mean(0)), FaceGeometry.concatenate(refined)


def _list_level_sizes(image: Image.Image) -> list[int]:
    sizes = [max(MIN_FIRST_LEVEL_SIZE, max(image.size) // 2)]
    while sizes[-1] > MAX_COARSE_LEVEL_SIZE:
        sizes.append(sizes[-1] // LEVEL_RATIO)
    return [*sizes, *LAST_LEVEL_SIZES]


def build_pyramid(image: Image.Image, level_sizes: Sequence[int] = ()) -> list[Image.Image]:
    """Returns `image`, followed by the levels at which proposals are generated. `level_sizes` are longer sides."""
    pyramid, sizes = [image], level_sizes or _list_level_sizes(image)
    for longer_side in sorted({min(size, max(image.size)) for size in sizes}, reverse=True):
        width, height = (max(1, round(length * longer_side / max(image.size))) for length in image.size)
        # A gap of 1 averages whole blocks of pixels, which is several times as fast as the bilinear filter.
        reducing_gap = 1.0 if longer_side > MAX_COARSE_LEVEL_SIZE else 2.0
        pyramid.append(pyramid[-1].resize((width, height), Image.Resampling.BILINEAR, reducing_gap=reducing_gap))
    return pyramid


def crop_from_pyramid(
    pyramid: Sequence[Image.Image], affine_matrix: np.ndarray, size: int = REFINEMENT_CROP_SIZE
) -> Image.Image:
    """Warps a crop of `size` pixels, padded with gray, from the smallest level that has enough resolution."""
    image, scale = pyramid[0], get_scale(affine_matrix)
    min_width = MIN_CROP_OVERSAMPLING * size * image.width / scale
    level = next((level for level in reversed(pyramid) if level.width >= min_width), image)
    crop = warp_face(level, affine_matrix * np.divide(level.size, image.size)[:, None], size)
    is_valid = compute_valid_mask(affine_matrix, image.size, size)
    return Image.fromarray(np.where(is_valid[..., None], np.asarray(crop), PADDING_VALUE))


def _estimate_direction(landmarks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a vector along the face's x axis, from the eyes and mouth: either alone is unreliable on a profile."""
    x_axis = landmarks[1] - landmarks[0] + landmarks[4] - landmarks[3]
    y_axis = landmarks[3] - landmarks[0] + landmarks[4] - landmarks[1]
    return x_axis[0] + y_axis[1], x_axis[1] - y_axis[0]


def estimate_roll(landmarks: np.ndarray) -> np.ndarray:
    """Returns the in-plane rotation of ... x 5 x 2 landmarks, in radians."""
    cos, sin = _estimate_direction(np.moveaxis(landmarks, (-2, -1), (0, 1)))
    return np.asarray(np.arctan2(sin, cos))


def _estimate_rotation(landmarks: np.ndarray) -> np.ndarray:
    cos, sin = _estimate_direction(landmarks)
    return np.stack([cos, -sin, sin, cos]).reshape(2, 2) / (np.hypot(cos, sin) + 1e-12)


def compute_crop_matrix(face: FaceGeometry[np.ndarray]) -> np.ndarray:
    scale = REFINEMENT_CROP_SCALE * face.box_size.mean() / np.ptp(TEMPLATE_BOX, axis=0).mean()
    linear = _estimate_rotation(face.landmarks) * scale
    return np.column_stack([linear, face.box_center - linear @ (0.5, 0.5)])


def compute_corners(face: FaceGeometry[np.ndarray]) -> np.ndarray:
    """Returns two corners of the box around the face's ellipse, which rotation inflates less than a rectangle."""
    half_size = np.linalg.norm(_estimate_rotation(face.landmarks) * face.box_size / 2, axis=1)
    return np.stack([face.box_center - half_size, face.box_center + half_size])


def _compute_clipped_box(points: np.ndarray, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
    x0, y0, x1, y1 = np.clip([points.min(0), points.max(0)], 0, image_size).ravel().tolist()
    return x0, y0, x1, y1


def _suppress_overlaps(scores: np.ndarray, faces: FaceGeometry[np.ndarray]) -> ScoredFaces:
    """Non-maximum suppression by center distance, relative to the larger box. Sorts by descending score."""
    order, indices = np.argsort(-scores, kind="stable"), []
    sizes = faces.box_size.mean(-1)
    while len(order):
        best, order = order[0], order[1:]
        indices.append(int(best))
        distances = np.linalg.norm(faces.box_center[order] - faces.box_center[best], axis=1)
        order = order[distances > NMS_DISTANCE * np.maximum(sizes[order], sizes[best])]
    return scores[indices], faces[indices]
