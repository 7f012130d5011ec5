"""Metric models whose features are downsampled pixels, so that the expected metrics are known."""

import torch
from torch.nn import functional as F

from fdnn.io.images import to_float_tensor, to_pil_images


class PixelMetricModels:
    def embed_identity(self, faces):
        return F.adaptive_avg_pool2d(to_float_tensor(faces), 4).flatten(1)

    def embed_dinov2(self, faces, size=None):
        return self.embed_identity(faces)

    def embed_dinov2_crops(self, crops):
        return self.embed_identity(crops)

    def save_cache(self):
        pass

    def classify_photos(self, faces):
        return torch.ones(len(faces))


def make_random_faces(count, size=128):
    """Distinct images of 4 x 4 colored blocks."""
    return to_pil_images(F.interpolate(torch.rand(count, 3, 4, 4, generator=torch.Generator().manual_seed(0)), size))
