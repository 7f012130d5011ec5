"""An sRGB-like view of PQ or HLG pixels for the networks, and the way back for the pixels that they change.

The formulas are those of ITU-R BT.2100. Linear values are relative to the reference white of BT.2408.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageChops, ImageFilter

PQ, HLG = HDR_TRANSFERS = 16, 18  # ITU-T H.273 codes
REFERENCE_WHITE, PEAK_WHITE = 203, 1000  # in cd/m²
KNEE = 0.6  # linear values above it are compressed into the view's range
VIEW_GAMMA = 2.4
BT709_TO_BT2020 = np.array([(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)], np.float32)
LUT_SIZE = 52


@dataclass(frozen=True, eq=False)
class HdrPixels:
    """A frame's H x W x 3 uint16 signal in BT.2020, and its tone-mapped `view`, which must not be modified."""

    signal: np.ndarray
    transfer: int
    view: Image.Image

    @staticmethod
    def from_signal(signal: np.ndarray, transfer: int) -> "HdrPixels":
        view = Image.fromarray((signal >> 8).astype(np.uint8)).filter(make_view_lut(transfer))
        return HdrPixels(signal, transfer, view)

    def merge_changes(self, image: Image.Image) -> np.ndarray:
        """Returns the signal, replaced wherever `image` differs from `view`."""
        difference = ImageChops.difference(image, self.view)
        if (box := difference.getbbox()) is None:
            return self.signal
        is_changed, signal = np.asarray(difference.crop(box)).any(2), self.signal.copy()
        compressed = (np.asarray(image.crop(box))[is_changed] / np.float32(255)) ** VIEW_GAMMA
        excess = (compressed - KNEE).clip(0)
        linear = compressed - excess + excess * (1 - KNEE) / (1 - KNEE - excess).clip(1e-3)
        luminance = (REFERENCE_WHITE * linear).clip(0, PEAK_WHITE) @ BT709_TO_BT2020.T
        signal[box[1] : box[3], box[0] : box[2]][is_changed] = 65535 * _encode_luminance(luminance, self.transfer)
        return signal


def _encode_luminance(luminance: np.ndarray, transfer: int) -> np.ndarray:
    """Maps cd/m² to a signal in [0, 1]. HLG's system gamma is applied to each channel."""
    if transfer == PQ:
        power = (luminance / 10000) ** (2610 / 16384)
        return np.asarray(((3424 + 32 * 2413 * power) / (4096 + 32 * 2392 * power)) ** (2523 / 32)).clip(0, 1)
    scene = (luminance / PEAK_WHITE) ** (1 / 1.2)
    logarithmic = 0.17883277 * np.log((12 * scene).clip(1) - 0.28466892) + 0.55991073
    return np.where(scene < 1 / 12, np.sqrt(3 * scene), logarithmic).clip(0, 1)


@cache
def make_view_lut(transfer: int) -> ImageFilter.Color3DLUT:
    luminances = np.linspace(0, 1, 4096) ** 4 * (10000 if transfer == PQ else PEAK_WHITE)
    axis = np.interp(np.linspace(0, 1, LUT_SIZE), _encode_luminance(luminances, transfer), luminances)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij")[::-1], -1)  # red varies fastest
    linear = (grid / REFERENCE_WHITE @ np.linalg.inv(BT709_TO_BT2020).T).clip(0)
    excess = (linear - KNEE).clip(0)
    compressed = linear - excess + excess * (1 - KNEE) / (1 - KNEE + excess)
    return ImageFilter.Color3DLUT(LUT_SIZE, (compressed ** (1 / VIEW_GAMMA)).astype(np.float32))  # type: ignore[arg-type]
