"""Following a face between frames by direct image alignment, which is less expensive and less noisy than detection.

A `pose` is the 3 x 3 form of an affine matrix from the aligned crop's unit square to image pixels.
"""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from ..face.alignment import UNIT_SQUARE, compute_bounding_box, get_scale, make_pixel_grid, transform_points

PATCH_SIZES = (12, 36)  # from coarse to fine
MAX_ITERATIONS = 6
CONVERGENCE_STEP = 0.02  # in patch pixels
# From the patch's unit square, centered on 0, to the crop's. It covers the brows, the cheeks and the chin.
PATCH_TO_CROP = np.array([(0.6, 0, 0.5), (0, 0.6, 0.57), (0, 0, 1)])
CROP_TO_PATCH = np.linalg.inv(PATCH_TO_CROP)


@dataclass(frozen=True, eq=False)
class _Level:
    size: int
    values: np.ndarray  # standardized
    solver: np.ndarray  # 4 x size², from a residual to the step in scale, rotation and translation


class FaceTemplate:
    """A face's grayscale appearance in one frame. Matching is invariant to brightness and contrast."""

    def __init__(self, luma: Image.Image, pose: np.ndarray) -> None:
        self._levels = []
        for size in PATCH_SIZES:
            patch = _PatchSampler(luma, pose, size).sample_patch(pose)
            gradient_y, gradient_x = np.gradient(patch.reshape(size, size), 1 / size)
            x, y = make_pixel_grid(size).transpose(2, 0, 1) - 0.5
            derivatives = [gradient_x * x + gradient_y * y, gradient_y * x - gradient_x * y, gradient_x, gradient_y]
            jacobian, weights = np.reshape(derivatives, (4, -1)), (1 - 4 * (x * x + y * y)).clip(0.05).ravel()
            hessian = jacobian * weights @ jacobian.T + np.eye(4)
            self._levels.append(_Level(size, patch, np.linalg.solve(hessian, jacobian * weights)))

    def estimate_pose(self, luma: Image.Image, initial_pose: np.ndarray) -> tuple[np.ndarray, float]:
        """Returns the face's pose in `luma` and its correlation, by inverse compositional Gauss-Newton steps."""
        pose = initial_pose
        for level in self._levels:
            sampler = _PatchSampler(luma, pose, level.size)
            for _ in range(MAX_ITERATIONS):
                patch = sampler.sample_patch(pose)
                residual = patch - level.values
                # Huber weights, so that a moving mouth or an occluder does not pull the pose.
                limit = 2 * np.abs(residual).mean()
                scale, angle, x, y = step = (level.solver @ residual.clip(-limit, limit)).clip(-0.2, 0.2)
                update = np.array([(1 + scale, -angle, x), (angle, 1 + scale, y), (0, 0, 1)])
                pose = pose @ PATCH_TO_CROP @ np.linalg.inv(update) @ CROP_TO_PATCH
                if np.abs(step).max() * level.size < CONVERGENCE_STEP:
                    break
        return pose, float(patch @ level.values / patch.size)


class _PatchSampler:
    """Holds the surroundings of `pose`, low-pass filtered for a patch of `size`."""

    def __init__(self, luma: Image.Image, pose: np.ndarray, size: int) -> None:
        patch_matrix = (pose @ PATCH_TO_CROP)[:2]
        box = compute_bounding_box(transform_points(patch_matrix, 1.6 * (UNIT_SQUARE - 0.5)), luma.size)
        box_size = np.subtract(box[2:], box[:2])
        width, height = (math.ceil(length * min(1, size / get_scale(patch_matrix))) for length in box_size)
        region = luma.resize((width, height), Image.Resampling.BILINEAR, box, reducing_gap=4.0)
        # Bicubic upsampling reduces the bias of the bilinear samples. The border repeats the image's edge.
        upsampled = np.asarray(region.convert("F").resize((2 * width, 2 * height), Image.Resampling.BICUBIC))
        self._pixels, self._size = np.pad(upsampled, ((0, 1), (0, 1)), "edge"), size
        scale = np.divide((2 * width, 2 * height), box_size)
        self._image_to_region = np.column_stack([np.diag(scale), -scale * box[:2] - 0.5])

    def sample_patch(self, pose: np.ndarray) -> np.ndarray:
        """Returns size² values with mean 0 and standard deviation 1, or zeros for a uniform patch."""
        matrix = self._image_to_region @ pose @ PATCH_TO_CROP
        points = matrix[:, :2] @ (make_pixel_grid(self._size).reshape(-1, 2).T - 0.5) + matrix[:, 2:]
        height, width = self._pixels.shape
        points = points.clip(0, [[width - 2], [height - 2]])
        corners = points.astype(int)
        (x, y), index, pixels = points - corners, corners[1] * width + corners[0], self._pixels.ravel()
        top, bottom = (pixels[i] * (1 - x) + pixels[i + 1] * x for i in (index, index + width))
        patch = top + (bottom - top) * y
        patch -= patch.mean()
        return np.asarray(patch / (math.sqrt(patch @ patch / patch.size) + 1e-3))
