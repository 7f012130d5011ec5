import torch

from fdnn.models.conditioning import make_empty_conditioning, make_example_conditioning
from fdnn.models.generator import Generator
from fdnn.styles.rng import Rng


@torch.no_grad()
def test_add_conditioning_keeps_a_trained_generators_output(v1_directory):
    generator = Generator.from_pretrained(v1_directory / "model")
    size = generator.config.image_size
    image, strength = Rng(0).rand(2, 3, size, size), torch.tensor([0.2, 0.9])
    expected = generator(image, strength)
    torch.manual_seed(0)
    generator.add_conditioning()
    torch.testing.assert_close(generator(image, strength, **make_example_conditioning(image)), expected)
    for parameter in generator.conditioning.parameters():
        parameter.normal_()
    torch.testing.assert_close(generator(image, strength, **make_empty_conditioning(image)), expected)
