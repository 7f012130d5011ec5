"""A face's track: the observations of one face in one scene, and the decisions that are made from all of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby

import numpy as np
from PIL import Image

from ..face.alignment import estimate_similarity_transform, get_scale
from ..face.detection import HIGH_SCORE_THRESHOLD
from ..face.fields import apply_smoothstep

CONFIRMATION_COUNT = 3  # detections
MIN_DETECTION_RATE = 0.75  # of the attempts, unless the face has high scores
EASE_SECONDS = 0.16
SHAPE_WINDOW = 21  # frames over which the detector's corrections are smoothed


@dataclass(frozen=True, eq=False)
class Observation:
    """One detection of a tracked face."""

    frame_index: int
    template_index: int  # equal for frames between which the face moved rigidly
    shape: np.ndarray  # the 5 x 2 landmarks, in the coordinates that the frame's pose maps to the image
    score: float
    is_photo: bool
    weight: float  # higher for a face that is large, well exposed and confidently detected


@dataclass(frozen=True, eq=False)
class Track:
    """A confirmed face in the consecutive frames from `first_frame_index`."""

    first_frame_index: int
    landmarks: np.ndarray  # frames x 5 x 2
    opacities: np.ndarray  # for each frame
    key_crop: Image.Image  # the aligned crop of the observation with the highest weight
    is_photo: bool
    max_scale: float  # the largest side length of the aligned crop, in image pixels

    @property
    def end_frame_index(self) -> int:
        return self.first_frame_index + len(self.landmarks)


@dataclass(eq=False)
class TrackRecord:
    """What tracking collects. `poses` and `intervals` (start and end times) are by frame index; poses have gaps."""

    key_crop: Image.Image
    poses: dict[int, np.ndarray] = field(default_factory=dict)
    intervals: dict[int, tuple[float, float]] = field(default_factory=dict)
    observations: list[Observation] = field(default_factory=list)
    attempt_count: int = 0  # frames in which the detector ran
    starts_with_scene: bool = False

    @property
    def is_photo(self) -> bool:
        """The weighted majority of the classifier's decisions."""
        return sum(item.weight if item.is_photo else -item.weight for item in self.observations) > 0

    def build_track(self, last_frame_index: int, ends_with_scene: bool) -> Track | None:
        """Returns the track up to `last_frame_index`, or None if its detections are too few to trust."""
        known_indices = sorted(index for index in self.poses if index <= last_frame_index)
        indices = np.arange(known_indices[0], known_indices[-1] + 1)
        spans_scene = self.starts_with_scene and ends_with_scene
        if not self._is_confirmed(min(CONFIRMATION_COUNT, len(indices)) if spans_scene else CONFIRMATION_COUNT):
            return None
        poses = _interpolate_arrays(indices, known_indices, [self.poses[index][:2] for index in known_indices])
        landmarks = self._interpolate_shapes(indices) @ poses[:, :, :2].transpose(0, 2, 1) + poses[:, None, :, 2]

        starts, ends = np.array([self.intervals[index] for index in indices.tolist()]).T
        opacities = np.ones(len(indices))
        if not self.starts_with_scene:
            opacities *= apply_smoothstep(ends - starts[0], 0, EASE_SECONDS)
        if not ends_with_scene:
            opacities *= apply_smoothstep(ends[-1] - starts, 0, EASE_SECONDS)
        max_scale = max(get_scale(estimate_similarity_transform(points)) for points in landmarks)
        return Track(int(indices[0]), landmarks, opacities, self.key_crop, self.is_photo, max_scale)

    def _is_confirmed(self, required_count: int) -> bool:
        scores = np.array([observation.score for observation in self.observations])
        is_consistent = len(scores) >= max(required_count, MIN_DETECTION_RATE * self.attempt_count)
        return is_consistent or int(np.count_nonzero(scores >= HIGH_SCORE_THRESHOLD)) >= required_count

    def _interpolate_shapes(self, frame_indices: np.ndarray) -> np.ndarray:
        """The shape is constant while the face is rigid, which averages out all of the detector's noise."""
        shapes = []
        for _, group in groupby(self.observations, lambda observation: observation.template_index):
            group_shapes, weights = zip(*((item.shape, item.weight) for item in group), strict=True)
            shapes += len(weights) * [np.average(group_shapes, 0, weights)]
        known_indices, window = [item.frame_index for item in self.observations], np.hanning(SHAPE_WINDOW)
        padded_indices = np.arange(frame_indices[0] - SHAPE_WINDOW // 2, frame_indices[-1] + SHAPE_WINDOW // 2 + 1)
        interpolated = _interpolate_arrays(padded_indices, known_indices, shapes)
        return np.apply_along_axis(np.convolve, 0, interpolated, window / window.sum(), "valid")


def assign_face_indices(tracks: Sequence[Track]) -> dict[Track, int]:
    """Gives each track the lowest index that is free when it starts, largest first."""
    face_indices: dict[Track, int] = {}
    end_frame_indices: dict[int, int] = {}  # by face index
    for track in sorted(tracks, key=lambda track: (track.first_frame_index, -np.ptp(track.landmarks[0], axis=0).sum())):
        index = next(index for index in count() if end_frame_indices.get(index, 0) <= track.first_frame_index)
        face_indices[track], end_frame_indices[index] = index, track.end_frame_index
    return face_indices


def _interpolate_arrays(indices: np.ndarray, known_indices: Sequence[int], arrays: Sequence[np.ndarray]) -> np.ndarray:
    columns = np.reshape(arrays, (len(arrays), -1)).T
    return np.stack([np.interp(indices, known_indices, x) for x in columns], 1).reshape(-1, *arrays[0].shape)
