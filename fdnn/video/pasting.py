"""Pasting of one face into many frames.

`paste_faces` rotates at about the face's own resolution, so its interpolation error depends on the subpixel position,
and a moving face shimmers. Here the face is oversampled once, which also makes each frame's paste less expensive.
"""

import math

import numpy as np
from PIL import Image

from ..face.alignment import UNIT_SQUARE, compute_bounding_box, get_scale, invert_affine, transform_points
from ..face.compositing import FaceLayer
from .appearance import Exposure

OVERSAMPLING, MAX_OVERSAMPLED_SIZE = 3, 1024
RESOLUTION_STEP = 1.1  # a zoom resamples the face at multiples of this factor


class OversampledLayer:
    """A `FaceLayer` that can be pasted at any position."""

    def __init__(self, layer: FaceLayer) -> None:
        self._layer, self._pixels, self._resolution = layer, layer.pixels, 0
        x0, y0, x1, y1 = layer.mask.getbbox() or (0, 0, 0, 0)
        self._mask_corners = ((x0 - 1, y0 - 1) + UNIT_SQUARE * (x1 - x0 + 2, y1 - y0 + 2)) / layer.mask.width

    def paste_into(self, canvas: Image.Image, affine_matrix: np.ndarray, exposure: Exposure, opacity: float) -> None:
        self._resample_pixels(get_scale(affine_matrix))
        box = compute_bounding_box(transform_points(affine_matrix, self._mask_corners), canvas.size)
        inverse, box_size = invert_affine(affine_matrix), (box[2] - box[0], box[3] - box[1])
        inverse[:, 2] += inverse[:, :2] @ box[:2]
        pixels, mask = (
            x.transform(
                box_size, Image.Transform.AFFINE, (x.width * inverse).ravel().tolist(), Image.Resampling.BILINEAR
            )
            for x in (self._pixels, self._layer.mask)
        )
        if opacity < 1:
            mask = mask.point(lambda value: round(value * opacity))
        canvas.paste(exposure.apply(pixels), box, mask)

    def _resample_pixels(self, scale: float) -> None:
        """Removes the detail that a crop of `scale` pixels cannot hold, which would alias."""
        resolution = min(
            self._layer.pixels.width, round(RESOLUTION_STEP ** math.ceil(math.log(scale, RESOLUTION_STEP)))
        )
        if resolution != self._resolution:
            size = max(resolution, min(OVERSAMPLING * resolution, MAX_OVERSAMPLED_SIZE))
            filtered = self._layer.pixels.resize((resolution, resolution), Image.Resampling.LANCZOS)
            self._pixels, self._resolution = filtered.resize((size, size), Image.Resampling.BICUBIC), resolution
