"""Properties that every function of the form `(images, rng) -> images` must have."""

import pytest
import torch

from fdnn.io.images import to_float_tensor
from fdnn.models.microast import MicroAST
from fdnn.models.stylizer import StylizerConfig, TransformerNet
from fdnn.styles import degradations, neural, ops, procedural
from fdnn.styles.rng import Rng
from fdnn.styles.sampler import StyleSampler

WEIGHTLESS_STYLES = [
    *procedural.STYLES.values(),
    degradations.add_random_strokes,
    degradations.warp_facial_features,
    degradations.apply_camera_degradation,
    degradations.downsample_and_upsample,
    degradations.random_recrop,
    lambda images, rng: degradations.random_recrop(images, rng, tight_probability=0.6, max_stretch=0.1),
    ops.color_jitter,
]
SAMPLER_METHODS = [name for name in vars(StyleSampler) if not name.startswith("_")]


@pytest.fixture
def faces(photo):
    return to_float_tensor([photo.crop((160, 50, 288, 178)).resize((64, 64))] * 4)


def make_sampler(device="cpu"):
    stylizers = [TransformerNet(StylizerConfig(style_count=count)).requires_grad_(False).to(device) for count in (1, 3)]
    artworks = (255 * Rng(0).rand(3, 3, 64, 64)).byte().to(device)
    return StyleSampler(stylizers, MicroAST().requires_grad_(False).to(device), artworks, artworks)


@pytest.mark.parametrize("style", WEIGHTLESS_STYLES, ids=lambda style: style.__name__)
def test_style_is_deterministic_and_stays_in_range(style, faces):
    constant = torch.tensor([-1e-7, 0.5, 1]).view(3, 1, 1, 1).expand(3, 3, 64, 64)  # rounding can go below zero
    global_state = torch.get_rng_state()
    first, repeated, other = (style(torch.cat([faces, constant]), Rng(seed)) for seed in (1, 1, 2))
    assert torch.equal(first, repeated) and not torch.equal(first, other)
    assert first.shape == (7, 3, 64, 64) and -1e-5 < first.min() <= first.max() < 1 + 1e-5
    assert torch.equal(torch.get_rng_state(), global_state)


@pytest.mark.parametrize("method", SAMPLER_METHODS)
def test_sampler_method_is_deterministic_and_ignores_global_rng(method, faces):
    style = getattr(make_sampler(), method)
    global_state = torch.get_rng_state()
    result = style(faces, Rng(1))
    assert result.shape == faces.shape and result.isfinite().all()
    assert torch.equal(result, style(faces, Rng(1))) and torch.equal(torch.get_rng_state(), global_state)


def test_sampler_gives_each_image_its_own_style(faces):
    sampler, rng = make_sampler(), Rng(0)
    neural_faces = sampler.augment_strongly(sampler.apply_randomized_neural(faces, rng), rng)
    for result in (sampler.apply_procedural(faces, rng), sampler.apply_subtle_style(faces, rng), neural_faces):
        assert len(result.flatten(1).unique(dim=0)) == len(faces)


def test_sampler_gives_microast_a_style_image_from_the_artworks(faces):
    microast = MicroAST().requires_grad_(False)
    artworks = (255 * Rng(0).rand(1, 3, 64, 64)).byte()
    result = StyleSampler([], microast, artworks, artworks[:0]).apply_randomized_neural(faces[:1], Rng(0))
    assert torch.equal(result, microast(faces[:1], artworks / 255))
    assert StyleSampler([], microast, artworks[:0], artworks).microast is None


def test_apply_perturbed_stylizer_leaves_weights_unchanged(faces):
    stylizer = TransformerNet().requires_grad_(False)
    expected = stylizer(faces[:1])
    perturbed = neural.perturb_norm_parameters(stylizer, Rng(0))
    assert set(perturbed) == {name for name, _ in stylizer.named_parameters() if name.startswith("norm.")}
    assert (neural.apply_perturbed_stylizer(stylizer, faces[:1], Rng(0)) - expected).abs().mean() > 0.01
    assert torch.equal(stylizer(faces[:1]), expected)


class MetaRng(Rng):
    """The meta device has no generator, and no values to sample."""

    def __init__(self, seed):
        super().__init__(seed)
        self.device, self.device_generator = torch.device("meta"), None


def test_sampler_never_reads_device_values():
    """Meta tensors have no data, so an operation that would wait for a GPU's result raises."""
    sampler, images = make_sampler("meta"), torch.empty(2, 3, 64, 64, device="meta")
    for style in [*WEIGHTLESS_STYLES, *(getattr(sampler, method) for method in SAMPLER_METHODS)]:
        assert style(images, MetaRng(0)).shape == images.shape
