import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from fdnn import FDNNError, load_pages
from fdnn.io.images import Page, encode_pages, load_image, read_metadata, read_pages
from fdnn.io.metadata import Metadata
from tests.helpers import encode_to_bytes, max_absolute_error, mean_absolute_error


@pytest.fixture(scope="module")
def image(portrait):
    return portrait.resize((36, 32))


def encode_tiff(*pages, byteorder="<"):
    """Each page is an array and the options of `TiffWriter.write`."""
    with tifffile.TiffWriter(file := io.BytesIO(), byteorder=byteorder) as writer:
        for samples, options in pages:
            writer.write(samples, metadata=None, **options)
    return file


def scale_samples(image, bit_count=16):
    return (np.asarray(image) / 255 * (2**bit_count - 1)).round().astype("u4" if bit_count > 16 else "u2")


@pytest.mark.parametrize("bit_count", [10, 12, 14, 16, 32])
@pytest.mark.parametrize("photometric", ["minisblack", "miniswhite", "rgb"])
def test_load_image_equals_8_bit_version(image, bit_count, photometric):
    expected = image if photometric == "rgb" else image.convert("L")
    samples = scale_samples(ImageOps.invert(expected) if photometric == "miniswhite" else expected, bit_count)
    page = samples, {"photometric": photometric, "bitspersample": bit_count}
    for byteorder in "<>":
        assert load_image(encode_tiff(page, byteorder=byteorder)) == expected.convert("RGB")
    if (photometric, bit_count) in (("minisblack", 12), ("miniswhite", 16), ("minisblack", 32)):
        assert load_image(Image.open(encode_tiff(page))) == expected.convert("RGB")


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
def test_load_image_clips_float_highlight(image, dtype):
    samples = (np.asarray(image) / 255).astype(dtype)
    samples[0, 0] = 40, np.inf, np.nan
    actual = np.asarray(load_image(encode_tiff((samples, {"photometric": "rgb", "compression": "lzw"}))))
    assert max_absolute_error(actual[1:], np.asarray(image)[1:]) <= 1 and actual[0, 0].tolist() == [255, 255, 0]


@pytest.mark.parametrize(("mode", "photometric"), [("L", "minisblack"), ("RGB", "rgb"), ("CMYK", "separated")])
@pytest.mark.parametrize("extra_sample", ["unassalpha", "assocalpha"])
def test_load_image_reads_planar_tiff_with_alpha(image, mode, photometric, extra_sample):
    colors = scale_samples(image.convert(mode)) // (5 if extra_sample == "assocalpha" else 1)
    samples = np.dstack([colors, np.full((32, 36), 65535 // 5, "u2")]).transpose(2, 0, 1)
    options = {"photometric": photometric, "planarconfig": "separate", "extrasamples": [extra_sample]}
    actual = load_image(encode_tiff((samples, options)))
    assert actual.getchannel("A").getextrema() == (51, 51)
    assert max_absolute_error(actual.convert("RGB"), image.convert(mode).convert("RGB")) <= 1


def test_load_image_reads_16_bit_cielab(image):
    file = io.BytesIO(encode_to_bytes(image.convert("LAB"), "TIFF"))
    samples = tifffile.imread(file).astype("u2") << 8
    assert load_image(encode_tiff((samples, {"photometric": "cielab"}))) == load_image(file)
    assert mean_absolute_error(load_image(file), image) < 2


def test_encode_pages_round_trips_alpha_and_metadata(image, tmp_path):
    transparent = image.convert("RGBA")
    transparent.putalpha(image.convert("L"))
    expected = [(transparent, Metadata()), (image, Metadata((72.5, 300), "Dürer", "© Museum").mark_synthetic())]
    encode_pages((Page(*page) for page in expected), tmp_path / "a.tif")
    assert [(page.image, page.metadata) for page in read_pages(tmp_path / "a.tif")] == expected


def test_load_image_applies_linear_profile_without_banding():
    expected = np.tile(np.arange(11, 60, dtype=np.uint8)[:, None], (2, 1, 3))
    samples = (65535 * ((expected / 255 + 0.055) / 1.055) ** 2.4).round().astype("u2")
    options = {"photometric": "rgb", "iccprofile": imagecodecs.cms_profile("linearrgb")}
    assert max_absolute_error(load_image(encode_tiff((samples, options))), expected) <= 1


def test_16_bit_tiff_keeps_orientation_and_metadata(image):
    tags = [(274, "H", 1, 6), (315, "s", 0, "Dürer".encode())]
    options = {"photometric": "rgb", "resolution": (300, 600), "resolutionunit": "inch", "extratags": tags}
    file = encode_tiff((scale_samples(image.transpose(Image.Transpose.ROTATE_90)), options))
    assert load_image(file) == image
    assert read_metadata(file) == Metadata(dpi=(600, 300), artist="Dürer")


def test_load_pages_skips_thumbnails_and_mixes_bit_depths(image):
    thumbnail, flipped = (np.asarray(image)[::4, ::4], {"subfiletype": 1}), ImageOps.flip(image)
    file = encode_tiff(
        thumbnail, (scale_samples(image), {}), thumbnail, (np.asarray(flipped), {}), (np.asarray(image), {})
    )
    assert list(load_pages(file)) == [image, flipped, image]
    with pytest.raises(FDNNError, match="only a preview"):
        load_image(encode_tiff(thumbnail))


def test_load_pages_rejects_file_without_its_last_page(image):
    content = encode_tiff(*2 * [(np.asarray(image), {})]).getvalue()
    second_page_offset = tifffile.TiffFile(io.BytesIO(content)).pages[1].offset
    with pytest.raises(FDNNError, match="page 2 is missing"):
        list(load_pages(io.BytesIO(content[:second_page_offset])))


@pytest.mark.parametrize(("tag", "value"), [("TileWidth", 2**30), ("ImageLength", 64), ("TileByteCounts", 60_000)])
def test_load_image_rejects_header_that_exceeds_data(tag, value):
    (file := encode_tiff((np.ones((16, 16), "u2"), {"tile": (16, 16), "compression": "zlib"}))).seek(0)
    tifffile.TiffFile(file).pages[0].tags[tag].overwrite(value)
    with pytest.raises(FDNNError, match=r"megapixels|missing"):
        load_image(file)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["u1", "u2"]), st.dictionaries(st.integers(4, 250), st.integers(0, 255), min_size=1, max_size=4))
def test_load_pages_raises_only_fdnn_error_for_corrupt_header(dtype, changes):
    content = bytearray(encode_tiff((np.ones((8, 8, 3), dtype), {})).getvalue())
    for offset, value in changes.items():
        content[offset] = value
    try:
        modes = {page.mode for page in load_pages(io.BytesIO(content))}
    except FDNNError:
        return
    assert modes <= {"RGB", "RGBA"}
