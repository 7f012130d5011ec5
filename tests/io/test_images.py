import io
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageCms

from fdnn import FDNNError, load_pages
from fdnn.io.formats import open_image_file
from fdnn.io.images import composite_on_white, load_image, make_image_grid, save_image, to_float_tensor, to_pil_images
from tests.helpers import encode_to_bytes, mean_absolute_error

# For each EXIF orientation, the transpose from the upright image to the stored one.
STORED_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def encode_and_load(image, image_format="PNG", **options):
    return load_image(io.BytesIO(encode_to_bytes(image, image_format, **options)))


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_load_image_applies_exif_orientation(portrait, image_format, orientation):
    expected, exif = portrait.resize((72, 64)), Image.Exif()
    exif[274] = orientation
    stored = expected.transpose(STORED_TRANSPOSES[orientation]) if orientation > 1 else expected
    options = {"exif": exif} if image_format == "TIFF" else {"exif": exif.tobytes(), "quality": 95}
    assert mean_absolute_error(encode_and_load(stored, image_format, **options), expected) < 5


@pytest.mark.parametrize("image_format", ["JPEG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_destylize_detects_format_by_content(fast_model, portrait, image_format, tmp_path):
    path = tmp_path / "мой портрет 肖像.PNG"
    path.write_bytes(encode_to_bytes(portrait, image_format, **({} if image_format == "TIFF" else {"quality": 95})))
    actual, expected = fast_model.destylize(path).faces[0], fast_model.destylize(portrait).faces[0]
    assert np.abs(actual.landmarks - expected.landmarks).max() < 1.5
    assert mean_absolute_error(actual.restored, expected.restored) < 6


@pytest.mark.parametrize(("mode", "image_format"), [("P", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF"), ("CMYK", "JPEG")])
def test_load_image_converts_color_modes_to_rgb(portrait, mode, image_format):
    loaded = encode_and_load(portrait.quantize() if mode == "P" else portrait.convert(mode), image_format)
    assert loaded.mode == "RGB"
    assert mean_absolute_error(loaded, portrait) < 6


@pytest.mark.parametrize(
    ("dtype", "scale", "image_format"),
    [("u1", 1, "PNG"), ("u2", 257, "PNG"), (">u2", 257, "TIFF"), ("f4", 1 / 255, "TIFF")],
)
def test_load_image_rescales_any_bit_depth(portrait, dtype, scale, image_format):
    grayscale = portrait.convert("L")
    stored = Image.fromarray((np.array(grayscale, float) * scale).astype(dtype))
    assert encode_and_load(stored, image_format) == grayscale.convert("RGB")


def test_load_image_applies_icc_profile(portrait):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    bgr_profile = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    loaded = encode_and_load(Image.merge("RGB", portrait.split()[::-1]), icc_profile=bgr_profile)
    assert mean_absolute_error(loaded, portrait) < 1
    assert not loaded.info


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
@pytest.mark.parametrize(
    ("primaries", "transfer", "signal"),
    # The color (200, 40, 40) in PQ and in HLG, with white at 203 cd/m², and in Display P3.
    [(9, 16, (121, 77, 60)), (9, 18, (145, 65, 45)), (12, 13, (184, 57, 49))],
)
def test_load_image_converts_hdr_and_wide_gamut(image_format, primaries, transfer, signal):
    image = Image.new("RGB", (64, 64), signal)
    if image_format == "AVIF":
        content = imagecodecs.avif_encode(np.asarray(image), primaries=primaries, transfer=transfer)
    else:
        content = encode_to_bytes(
            image, "HEIF", quality=95, color_primaries=primaries, transfer_characteristics=transfer
        )
    assert load_image(io.BytesIO(content)).getpixel((9, 9)) == pytest.approx((200, 40, 40), abs=8)


def test_load_image_rejects_closed_image_and_text_file(portrait, tmp_path):
    portrait.save(path := tmp_path / "a.png")
    with Image.open(path) as image, path.open() as file, pytest.raises(FDNNError, match="binary file"):
        load_image(file)
    with pytest.raises(FDNNError, match="closed"):
        load_image(image)


def test_load_image_ignores_corrupt_icc_profile(portrait):
    assert encode_and_load(portrait, icc_profile=b"corrupt") == portrait


def test_destylize_preserves_alpha_and_ignores_transparent_color(model, portrait):
    results = []
    for transparent_color in ((255, 0, 0, 0), (0, 0, 255, 0)):
        image = portrait.convert("RGBA")
        image.paste(transparent_color, (0, 0, 100, 256))
        results.append(model.destylize(io.BytesIO(encode_to_bytes(image))))
        assert results[-1].image.getchannel("A") == image.getchannel("A")
    assert results[0].faces[0].restored == results[1].faces[0].restored
    assert composite_on_white(results[0].image) == composite_on_white(results[1].image)


def test_destylize_strips_metadata(model, portrait):
    exif = Image.Exif()
    exif[271], exif.get_ifd(0x8825)[1] = "Camera", "N"
    result = model.destylize(Image.open(io.BytesIO(encode_to_bytes(portrait, "JPEG", exif=exif, comment="home"))))
    for image in (result.image, result.faces[0].crop, result.faces[0].restored):
        assert not image.info
        assert not image.getexif()


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF", "BMP", "GIF"])
def test_load_image_rejects_truncated_file(portrait, image_format):
    content = encode_to_bytes(portrait, image_format)
    with pytest.raises(FDNNError, match=r"truncated|not an image"):
        load_image(io.BytesIO(content[: len(content) // 2]))


@pytest.mark.parametrize(
    "source", [None, 3, b"bytes", np.zeros((9, 9, 3)), np.zeros((3, 9, 9), np.uint8), io.BytesIO(), "missing.png", "."]
)
def test_load_image_rejects_invalid_source(source):
    with pytest.raises(FDNNError):
        load_image(source)


@pytest.mark.filterwarnings("error")
def test_image_below_size_limit_causes_no_pillow_warning():
    with open_image_file(io.BytesIO(b"P5 10000 9500 255 ")) as file:
        assert file.pages[0]().size == (10_000, 9_500)
    assert Image.new("1", (1, 1)).crop((0, 0, 10_000, 9_500)).width == 10_000


@pytest.mark.parametrize("image_format", ["TIFF", "HEIF"])
def test_load_pages_yields_every_page_and_load_image_warns(portrait, image_format):
    expected = [portrait.resize((72, 64)), portrait.rotate(180).resize((72, 64)), portrait.resize((64, 80))]
    file = io.BytesIO(encode_to_bytes(expected[0], image_format, save_all=True, append_images=expected[1:]))
    assert max(mean_absolute_error(*pair) for pair in zip(list(load_pages(file)), expected, strict=True)) < 8
    with pytest.warns(UserWarning, match="fdnn.load_pages"):
        assert mean_absolute_error(load_image(file), expected[0]) < 8


def test_load_pages_skips_auxiliary_image_of_jpeg(portrait):
    content = encode_to_bytes(portrait, "MPO", save_all=True, append_images=[portrait.convert("L")])
    assert [page.size for page in load_pages(io.BytesIO(content))] == [portrait.size]


def test_load_image_leaves_pixels_with_srgb_profile_unchanged(portrait, monkeypatch):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    assert encode_and_load(portrait, icc_profile=profile) == portrait
    monkeypatch.delattr(ImageCms.ImageCmsTransform, "apply")
    assert encode_and_load(portrait, icc_profile=profile) == portrait


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [10_001, 20_000])
def test_load_image_rejects_oversized_image_from_header(size):
    header = b"IHDR" + struct.pack(">IIBBBBB", size, size, 8, 2, 0, 0, 0)
    content = b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\x09IDAT"
    with pytest.raises(FDNNError, match="100 megapixels"):
        load_image(io.BytesIO(content))


@pytest.mark.parametrize(("name", "expected"), [("a.JPG", "JPEG"), ("a.jpeg", "JPEG"), ("a.png", "PNG")])
def test_save_image_selects_format_by_suffix(portrait, tmp_path, name, expected):
    save_image(portrait, tmp_path / name)
    with Image.open(tmp_path / name) as image:
        assert image.format == expected


@given(arrays(np.uint8, (3, 5, 3)))
def test_tensor_conversion_round_trips(pixels):
    batch = to_float_tensor([Image.fromarray(pixels)])
    assert (batch.dtype, batch.shape) == (torch.float32, (1, 3, 3, 5))
    assert np.array_equal(to_pil_images(batch)[0], pixels)


def test_make_image_grid_pads_short_rows_with_white():
    grid = make_image_grid([torch.zeros(2, 3, 1, 1), torch.full((1, 3, 1, 1), 0.2)])
    assert np.asarray(grid)[..., 0].tolist() == [[0, 0], [51, 255]]
