"""Losses that keep a restored face the same person, with the same expression.

They compare frozen networks' outputs and not pixels, so the reference may be a painting.
"""

from dataclasses import dataclass

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import FDNNError
from ..face.detection import REFINEMENT_CROP_SIZE
from ..models.detector import FaceDetector
from ..models.layers import get_luma
from .config import RunConfig, option
from .context import TrainingContext

RECOGNIZER_INPUT_SIZE = 112


@dataclass(frozen=True, kw_only=True)
class FidelityConfig(RunConfig):
    identity_backbone: str | None = option(
        None, "EdgeFace's edgeface_s_gamma_05.pt, which enables the identity and landmark losses", is_path=True
    )
    identity_weight: float = option(0.5, "weight of the cosine distance between identity embeddings", allow_zero=True)
    landmark_weight: float = option(10.0, "weight of the landmarks' L1 error, relative to the size", allow_zero=True)


def load_face_recognizer(path: str) -> nn.Module:
    """EdgeFace-S (George et al. 2024) is timm's EdgeNeXt-S with each linear layer factored into two."""
    network = timm.create_model("edgenext_small", num_classes=512)
    try:
        state = {key.removeprefix("model."): value for key, value in torch.load(path, "cpu", weights_only=True).items()}
        for layer in [key.removesuffix(".linear1.weight") for key in state if key.endswith(".linear1.weight")]:
            second, first = (state.pop(f"{layer}.linear{index}.weight") for index in (2, 1))
            state[f"{layer}.weight"], state[f"{layer}.bias"] = second @ first, state.pop(f"{layer}.linear2.bias")
        network.load_state_dict(state)
    except Exception as error:  # unpickling has no common base class of errors
        raise FDNNError(f"--identity-backbone {path} is not EdgeFace's edgeface_s_gamma_05.pt ({error}).") from error
    return network


class FidelityLoss(nn.Module):
    """Images are aligned crops in [0, 1]. Both networks see only luma, so their gradients cause no color artifacts."""

    def __init__(self, config: FidelityConfig, recognizer_path: str, context: TrainingContext) -> None:
        super().__init__()
        self.config, self.context = config, context
        self.recognizer, self.detector = load_face_recognizer(recognizer_path), FaceDetector.from_pretrained()
        context.move_to_device(self).eval().requires_grad_(False)

    def _analyze_faces(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The identity embeddings, and the detector's logit and landmarks at each anchor point."""

        def resize_luma(luma: Tensor, size: int) -> Tensor:
            return F.interpolate(luma, size, mode="bilinear", antialias=True).expand(-1, 3, -1, -1)

        luma, margin = get_luma(images.clamp(0, 1)), images.shape[3] // 8  # ArcFace's crop is the central 75%
        face = resize_luma(luma[:, :, margin:-margin, margin:-margin], RECOGNIZER_INPUT_SIZE)
        embeddings = self.context.with_autocast(self.recognizer)(2 * face - 1)
        logits, geometry = self.context.with_autocast(self.detector)(resize_luma(luma, REFINEMENT_CROP_SIZE))
        return embeddings, logits, geometry[:, :, :5] / REFINEMENT_CROP_SIZE

    def forward(self, output: Tensor, reference: Tensor, painting_strength: Tensor) -> dict[str, Tensor]:
        """`reference` holds photos, followed by one painting per value of `painting_strength`."""
        scale = F.pad(1 - 0.7 * painting_strength, (len(output) - len(painting_strength), 0), value=1)
        embeddings, _, landmarks = self._analyze_faces(output)
        target_embeddings, logits, target_landmarks = self._analyze_faces(reference)
        distance = 1 - F.cosine_similarity(embeddings, target_embeddings)
        error = torch.einsum("nc,ncpx->npx", logits.softmax(1), landmarks - target_landmarks).abs().mean((1, 2))
        return {
            "identity": self.config.identity_weight * (scale * distance).mean(),
            "landmarks": self.config.landmark_weight * (scale * error).mean(),
        }


def build_fidelity_loss(config: FidelityConfig, context: TrainingContext) -> FidelityLoss | None:
    return FidelityLoss(config, config.identity_backbone, context) if config.identity_backbone else None
