import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin
from PIL.ExifTags import GPS, IFD
from PIL.ExifTags import Base as ExifTag

from fdnn.io.images import encode_image, read_metadata
from fdnn.io.metadata import MAX_TEXT_LENGTH, Metadata, normalize_text
from fdnn.version import __version__
from tests.helpers import encode_to_bytes, make_blank_image

EXPECTED_SOURCE_TYPE = "http://cv.iptc.org/newscodes/digitalsourcetype/compositeWithTrainedAlgorithmicMedia"
XMP = """<x:xmpmeta xmlns:x="adobe:ns:meta/"><r:RDF xmlns:r="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<r:Description xmlns:d="http://purl.org/dc/elements/1.1/" xmlns:e="http://ns.adobe.com/exif/1.0/" e:GPSLatitude="52,1N">
<d:creator><r:Seq><r:li>葛飾北斎</r:li><r:li>Ōi</r:li></r:Seq></d:creator>
<d:rights><r:Alt><r:li xml:lang="x-default">A &amp; B</r:li><r:li xml:lang="de">A und B</r:li></r:Alt></d:rights>
</r:Description></r:RDF></x:xmpmeta>""".encode()


def make_exif(**fields):
    exif = Image.Exif()
    exif.update({ExifTag[name]: value for name, value in fields.items()})
    return exif


def read_encoded_metadata(image_format, **options):
    return read_metadata(io.BytesIO(encode_to_bytes(make_blank_image((16, 16)), image_format, **options)))


def encode_with_metadata(suffix, metadata):
    encode_image(make_blank_image((16, 16)), buffer := io.BytesIO(), suffix, metadata)
    return buffer


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "HEIF", "TIFF"])
def test_read_metadata_reads_exif(image_format):
    artist = "Hals" if image_format == "TIFF" else "Dürer"  # Pillow writes only ASCII to a TIFF
    exif = make_exif(Artist=artist.encode(), Copyright="Museum", XResolution=300, YResolution=300, ResolutionUnit=2)
    expected = Metadata(dpi=(300, 300), artist=artist, copyright="Museum")
    assert read_encoded_metadata(image_format, exif=exif.tobytes()) == expected


def test_read_metadata_reads_xmp_iim_and_png_text():
    assert read_encoded_metadata("JPEG", xmp=XMP) == Metadata(artist="葛飾北斎; Ōi", copyright="A & B")
    records = b"\x1c\x02\x50\x00\x04Hals\x1c\x02\x74\x00\x06Museum"
    segment = b"Photoshop 3.0\x008BIM\x04\x04\x00\x00" + len(records).to_bytes(4) + records
    expected = Metadata(artist="Hals", copyright="Museum")
    assert read_encoded_metadata("JPEG", extra=b"\xff\xed" + (len(segment) + 2).to_bytes(2) + segment) == expected
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("Author", "Hals")
    png_info.add_text("Copyright", "Museum")
    assert read_encoded_metadata("PNG", pnginfo=png_info) == expected


@pytest.mark.parametrize(
    ("image_format", "options", "expected_dpi"),
    [
        ("JPEG", {"dpi": (300, 150), "exif": make_exif(Orientation=6)}, (150, 300)),
        ("JPEG", {"exif": make_exif(XResolution=100, YResolution=100, ResolutionUnit=3)}, (254, 254)),
        ("JPEG", {"exif": make_exif(Make="Camera")}, None),
        ("JPEG", {"exif": make_exif(XResolution=0, YResolution=10**6)}, None),
        ("TIFF", {}, None),
    ],
)
def test_read_metadata_returns_upright_dpi_or_none(image_format, options, expected_dpi):
    assert read_encoded_metadata(image_format, **options).dpi == expected_dpi


@pytest.mark.parametrize("options", [{"xmp": XMP[:200]}, {"xmp": b"<!DOCTYPE x>" + XMP}, {"xmp": b"\xff\xfe"}])
def test_read_metadata_skips_invalid_xmp(options):
    assert read_encoded_metadata("JPEG", exif=make_exif(Artist="Hals"), **options) == Metadata(artist="Hals")


@pytest.mark.parametrize("suffix", [".jpg", ".png"])
def test_encode_image_writes_label_and_omits_location_and_device(suffix):
    exif = make_exif(Make="Camera", Model="Serial 123", Artist="Hals")
    exif.get_ifd(IFD.GPSInfo)[GPS.GPSLatitudeRef] = "N"
    metadata = read_encoded_metadata("JPEG", exif=exif, xmp=XMP, dpi=(300, 300))
    buffer = encode_with_metadata(suffix, metadata.mark_synthetic())
    output = Image.open(buffer)
    assert f"<Iptc4xmpExt:DigitalSourceType>{EXPECTED_SOURCE_TYPE}<".encode() in output.info["xmp"]
    assert output.info["dpi"] == pytest.approx((300, 300), abs=0.01)
    assert set(output.getexif()) == {ExifTag.Software, ExifTag.Artist, ExifTag.Copyright}
    assert output.getexif()[ExifTag.Software] == f"fdnn {__version__}"
    assert not any(text in buffer.getvalue() for text in (b"Camera", b"Serial", b"GPS"))
    assert read_metadata(buffer).source_type == EXPECTED_SOURCE_TYPE
    assert read_metadata(encode_with_metadata(suffix, metadata)).source_type is None


@given(st.text(st.characters(exclude_characters="\r")) | st.just("&" * 10 * MAX_TEXT_LENGTH))
def test_encode_image_round_trips_any_text(text):
    metadata = Metadata(artist=normalize_text(text), copyright=normalize_text(text))
    assert read_metadata(encode_with_metadata(".jpg", metadata)) == metadata
