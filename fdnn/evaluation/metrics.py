"""The metrics of docs/evaluation.md.

Images are aligned N x 3 x S x S tensors in [0, 1]. Unless its docstring says otherwise, a function returns N values.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

METRIC_IMAGE_SIZE = 128  # the size at which the metrics and their pixel regions are defined
CHEEK_ROWS = slice(72, 84)
CHEEK_COLUMNS = (slice(42, 52), slice(76, 86))
MAX_LANDMARK_ERROR = 0.25  # a detection with a smaller landmark error counts towards detection recall


def _to_channels_last_array(images: Tensor) -> np.ndarray:
    return images.permute(0, 2, 3, 1).cpu().numpy()


def compute_psnr(outputs: Tensor, targets: Tensor) -> Tensor:
    """PSNR in dB, over RGB. It is capped at 60 dB, so that an exact copy keeps a mean finite."""
    return -10 * (outputs - targets).square().mean((1, 2, 3)).clamp(min=1e-6).log10()


def compute_ssim(outputs: Tensor, targets: Tensor) -> Tensor:
    """SSIM (Wang et al. 2004) with a Gaussian window of sigma 1.5, averaged over channels. Requires scikit-image."""
    from skimage.metrics import structural_similarity

    options = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False, "data_range": 1}
    pairs = zip(_to_channels_last_array(outputs), _to_channels_last_array(targets), strict=True)
    return torch.tensor([structural_similarity(output, target, channel_axis=2, **options) for output, target in pairs])


def compute_cheek_rgb(faces: Tensor) -> Tensor:
    """The mean RGB color of both cheeks of 128-pixel faces, N x 3."""
    return torch.cat([faces[:, :, CHEEK_ROWS, columns] for columns in CHEEK_COLUMNS], 3).mean((2, 3))


def compute_cheek_lab(faces: Tensor) -> Tensor:
    """The mean color of both cheeks of 128-pixel faces in CIELAB, N x 3. Requires scikit-image."""
    from skimage.color import rgb2lab

    return torch.from_numpy(rgb2lab(compute_cheek_rgb(faces).cpu().numpy()))


def compute_retrieval_hits(
    queries: Tensor, query_ids: np.ndarray, gallery: Tensor, gallery_ids: np.ndarray, top_k: int
) -> Tensor:
    """1 for each query embedding whose subject is among its `top_k` nearest gallery embeddings, otherwise 0."""
    nearest_indices = torch.cdist(queries, gallery).argsort(1)[:, :top_k].numpy()
    return torch.from_numpy((gallery_ids[nearest_indices] == query_ids[:, None]).any(1)).float()


def compute_kernel_distance(features: Tensor, reference_features: Tensor) -> float:
    """100 times the unbiased squared MMD between two sets of at least 2 feature vectors, N x D and M x D.

    The kernel is exp(-|a - b|^2) on unit-length vectors. Being unbiased, the estimate can be slightly negative.
    """
    x, y = (F.normalize(vectors.double(), dim=1) for vectors in (features, reference_features))

    def compute_kernel(a: Tensor, b: Tensor) -> Tensor:
        return (2 * a @ b.T - 2).exp()

    def compute_off_diagonal_mean(a: Tensor) -> Tensor:
        return compute_kernel(a, a).fill_diagonal_(0).sum() / (len(a) * (len(a) - 1))

    return 100 * (compute_off_diagonal_mean(x) + compute_off_diagonal_mean(y) - 2 * compute_kernel(x, y).mean()).item()


def compute_landmark_error(predicted: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The mean distance between ... x 5 x 2 landmarks, divided by the eye distance of `target`."""
    eye_distance = np.linalg.norm(target[..., 0, :] - target[..., 1, :], axis=-1)
    return np.linalg.norm(predicted - target, axis=-1).mean(-1) / eye_distance
