import pytest
import torch

from fdnn import FDNNError
from fdnn.models.stylizer import TransformerNet
from fdnn.styles.registry import load_styles, stylize_image
from fdnn.styles.rng import Rng


@pytest.fixture
def stylizer_directory(tmp_path):
    TransformerNet().save_pretrained(tmp_path / "wheat")
    return tmp_path / "wheat"


def test_load_styles_names_a_stylizer_by_its_stem(stylizer_directory):
    styles, images = load_styles([str(stylizer_directory), "ink"]), Rng(0).rand(1, 3, 48, 48)
    assert list(styles) == ["wheat", "ink"]
    expected = TransformerNet.from_pretrained(stylizer_directory)(images)
    assert torch.allclose(styles["wheat"](images, Rng(0)), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["cubism"], "no style cubism"), ([__file__], "not a stylizer"), (["ink", "ink"], "same name, ink")],
)
def test_load_styles_rejects_invalid_names(names, message):
    with pytest.raises(FDNNError, match=message):
        load_styles(names)


@pytest.mark.parametrize("size", [(1, 1), (61, 30), (1100, 9)])
def test_stylize_image_preserves_size_and_alpha(size, photo, stylizer_directory):
    image = photo.resize(size)
    image.putalpha(100)
    for style in load_styles([str(stylizer_directory), "pencil"]).values():
        result = stylize_image(image, style, Rng(0))
        assert result.size == size and result.getchannel("A").getextrema() == (100, 100)
