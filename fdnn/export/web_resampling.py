"""Resampling of traced arrays with ONNX's operators, where `face` uses Pillow.

`pixels` are 1 x H x W x 4 uint8, and `planes` are 1 x C x H x W float32. Sizes are (width, height).
"""

from typing import Any

import numpy as np
from PIL import Image

from ..face.alignment import plan_warp
from ..stages import make_resampling_matrix
from .array_tracing import TracedArray


def _apply_operator(operator: str, image: Any, *operands: Any, **attributes: Any) -> Any:
    """Applies an operator that maps four axes to four. The result's example shape is arbitrary."""
    name = image.builder.add_node(operator, image.name, *operands, **attributes)
    return TracedArray(image.builder, name, np.ones((1, 1, 1, 1)))


def _convert_to_indices(array: Any) -> str:
    return array.builder.add_cast(array.name, np.int64)


def get_image_size(pixels: Any) -> Any:
    """Returns the width and the height."""
    shape = pixels.builder.add_cast(pixels.builder.add_node("Shape", pixels.name), np.float32)
    return TracedArray(pixels.builder, shape, np.ones(4))[[2, 1]]


def convert_to_planes(pixels: Any) -> Any:
    """Returns 1 x 3 x H x W float32 in [0, 255]."""
    planes = _apply_operator("Transpose", pixels[..., :3], perm=[0, 3, 1, 2])
    return TracedArray(pixels.builder, pixels.builder.add_cast(planes.name, np.float32), planes.example)


def convert_to_pixels(planes: Any) -> str:
    """Returns the name of 1 x H x W x C uint8."""
    pixels = _apply_operator("Transpose", np.rint(planes.clip(0, 255)), perm=[0, 2, 3, 1])
    return pixels.builder.add_cast(pixels.name, np.uint8)


def resize_square(array: Any, size: int, resample: Image.Resampling) -> Any:
    """Applies Pillow's filter `resample` to the last two axes, as two matrix products."""
    matrix = make_resampling_matrix(array.shape[-1], size, resample)
    return array if array.shape[-1] == size else matrix.T @ (array @ matrix)


def resize_image(image: Any, size: Any, mode: str, is_planar: bool = False) -> Any:
    """Resizes N x H x W x C, or planar N x C x H x W, to a traced (width, height), with antialiasing."""
    options = {"axes": [2, 3] if is_planar else [1, 2], "mode": mode, "antialias": 1, "exclude_outside": 1}
    return _apply_operator("Resize", image, None, None, _convert_to_indices(size[::-1]), **options)


def _make_lanczos_matrix(input_size: Any, output_size: Any) -> Any:
    """Returns output_size x input_size weights that downsample one axis. ONNX has no Lanczos filter."""
    builder, ratio = input_size.builder, input_size / output_size
    inputs, outputs = (
        TracedArray(builder, builder.add_node("Range", np.array(0.5, "f"), size.name, np.array(1, "f")), np.ones(1))
        for size in (input_size, output_size)
    )
    angles = np.pi * np.abs(inputs / ratio - outputs[:, None]).clip(1e-4, 3)
    weights = np.sin(angles) * np.sin(angles / 3) / np.square(angles)
    return weights / weights.sum(1, keepdims=True)


def sample_affine(image: Any, matrix: Any, size: Any, mode: str, padding_mode: str) -> Any:
    """Returns 1 x C x height x width. `matrix` maps the result to the planar `image`, both taken as unit squares."""
    theta: Any = np.column_stack([matrix[:, :2], matrix @ (1, 1, 2) - 1])[None]  # for squares from -1 to 1
    shape = _convert_to_indices(np.concatenate([np.ones(2), size[::-1]]))
    grid = image.builder.add_node("AffineGrid", theta.name, shape)
    return _apply_operator("GridSample", image, grid, mode=mode, padding_mode=padding_mode)


def warp_face(pixels: Any, affine_matrix: Any, size: int) -> Any:
    """Returns the crop of `alignment.warp_face` as 1 x 3 x size x size in [0, 1]."""
    corners, region_size, matrix = plan_warp(affine_matrix, get_image_size(pixels), size)
    region = _apply_operator("Slice", pixels, *map(_convert_to_indices, corners), np.array([2, 1]))
    reduced_size = np.minimum(corners[1] - corners[0], 5 * region_size)  # bounds the matrices
    rows, columns = (_make_lanczos_matrix(reduced_size[axis], region_size[axis]) for axis in (1, 0))
    planes = (rows @ convert_to_planes(resize_image(region, reduced_size, "linear")) @ columns.T).clip(0, 255)
    crop = sample_affine(planes, matrix, np.zeros_like(region_size) + size, "cubic", "border").clip(0, 255) / 255
    return TracedArray(crop.builder, crop.name, np.ones((1, 3, size, size), np.float32))
