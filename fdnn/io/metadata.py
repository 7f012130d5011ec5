"""The metadata of output files: an allowlist of the input's fields, and the label for generated content.

No metadata block is copied from an input, so location and device fields cannot reach an output.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from PIL import Image, IptcImagePlugin, PngImagePlugin
from PIL.ExifTags import Base as ExifTag

from ..version import __version__

SOFTWARE = f"fdnn {__version__}"
SOURCE_TYPE_PREFIX = "http://cv.iptc.org/newscodes/digitalsourcetype/"
COMPOSITE_SOURCE_TYPE = f"{SOURCE_TYPE_PREFIX}compositeWithTrainedAlgorithmicMedia"
# An input with one of these keeps its label, even if no face in it is restored.
SYNTHETIC_SOURCE_TYPES = frozenset(
    {COMPOSITE_SOURCE_TYPE, f"{SOURCE_TYPE_PREFIX}trainedAlgorithmicMedia", f"{SOURCE_TYPE_PREFIX}compositeSynthetic"}
)
XMP_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "xmp": "http://ns.adobe.com/xap/1.0/",
    "Iptc4xmpExt": "http://iptc.org/std/Iptc4xmpExt/2008-02-29/",
}
IIM_BYLINE, IIM_COPYRIGHT = (2, 80), (2, 116)
MAX_TEXT_LENGTH = 2000  # characters per field, so that EXIF and XMP each fit a 64 kB JPEG segment
MAX_DPI = 65535  # JFIF stores 16 bits
_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]+")


@dataclass(frozen=True)
class Metadata:
    """Every field that an output can have, apart from `SOFTWARE`. `source_type` is IPTC's DigitalSourceType."""

    dpi: tuple[float, float] | None = None
    artist: str | None = None
    copyright: str | None = None
    description: str | None = None
    source_type: str | None = None

    def mark_synthetic(self, has_generated_content: bool = True) -> Self:
        """Returns a copy that is labeled as a composite with generated content, or `self` if there is none."""
        return replace(self, source_type=COMPOSITE_SOURCE_TYPE) if has_generated_content else self


def normalize_text(*candidates: object) -> str | None:
    """Returns the first candidate that is non-empty text, without control characters and at most MAX_TEXT_LENGTH."""
    for value in candidates:
        if isinstance(value, list | tuple):
            value = "; ".join(filter(None, map(normalize_text, value)))
        if isinstance(value, str):
            with suppress(UnicodeError):  # Pillow decodes EXIF as Latin-1, but most writers use UTF-8
                value = value.encode("latin-1").decode("utf-8")
        elif isinstance(value, bytes):
            encoded = value
            try:
                value = encoded.decode("utf-8")
            except UnicodeError:
                value = encoded.decode("latin-1")
        if isinstance(value, str) and (text := _INVALID_XML_CHARACTERS.sub(" ", value).strip()):
            return text[:MAX_TEXT_LENGTH]
    return None


def extract_metadata(image: Image.Image) -> Metadata:
    """Reads XMP, EXIF, IPTC IIM and PNG text, in that order of precedence. A corrupt block is skipped."""
    exif: dict[int, Any] = {}
    iim: dict[Any, Any] = {}
    with suppress(Exception):  # the type depends on the parser
        exif = dict(image.getexif())
    with suppress(Exception):
        iim = IptcImagePlugin.getiptcinfo(image) or {}  # type: ignore[arg-type]
    info, xmp = image.info, _parse_xmp(image.info.get("xmp"))
    rights, source_types = _find_xmp_values(xmp, "dc:rights"), _find_xmp_values(xmp, "Iptc4xmpExt:DigitalSourceType")
    return Metadata(
        dpi=_get_dpi(image, exif),
        artist=normalize_text(
            _find_xmp_values(xmp, "dc:creator"), exif.get(ExifTag.Artist), iim.get(IIM_BYLINE), info.get("Author")
        ),
        copyright=normalize_text(
            rights[:1], exif.get(ExifTag.Copyright), iim.get(IIM_COPYRIGHT), info.get("Copyright")
        ),
        source_type=next((value for value in source_types if value in SYNTHETIC_SOURCE_TYPES), None),
    )


def _parse_xmp(packet: bytes | str | None) -> ElementTree.Element:
    """Returns an empty element for a missing or invalid packet. XMP has no DTD, so entities are never expanded."""
    with suppress(ElementTree.ParseError, ValueError):
        text = packet.decode("utf-8") if isinstance(packet, bytes) else packet
        if isinstance(text, str) and "<!DOCTYPE" not in text:
            return ElementTree.fromstring(text.replace("\0", "").strip())
    return ElementTree.Element("empty")


def _find_xmp_values(root: ElementTree.Element, name: str) -> list[str]:
    """Returns the values of a top-level property, which RDF stores as an attribute, an element or an array."""
    prefix, _, local_name = name.partition(":")
    tag, values = f"{{{XMP_NAMESPACES[prefix]}}}{local_name}", []
    for rdf in root.iter(f"{{{XMP_NAMESPACES['rdf']}}}RDF"):
        for description in rdf:
            values.append(description.get(tag, ""))
            for element in description.findall(tag):
                values += [element.get(f"{{{XMP_NAMESPACES['rdf']}}}resource", ""), *element.itertext()]
    return [value.strip() for value in values if value.strip()]


def _get_dpi(image: Image.Image, exif: dict[int, Any]) -> tuple[float, float] | None:
    """Returns the resolution of the upright image. Pillow's own `dpi` is a placeholder in some JPEG and TIFF files."""
    values: Iterable[Any]
    if "dpi" in image.info and (image.format in ("PNG", "BMP") or image.info.get("jfif_unit") in (1, 2)):
        values, scale = image.info["dpi"], 1.0
    else:
        values = exif.get(ExifTag.XResolution), exif.get(ExifTag.YResolution)
        scale = {2: 1.0, 3: 2.54}.get(exif.get(ExifTag.ResolutionUnit, 2), 0.0)  # per inch, per centimeter, no unit
    try:
        x, y = (scale * float(value) for value in values)
    except (TypeError, ValueError, ZeroDivisionError):
        return None
    if not (1 <= x <= MAX_DPI and 1 <= y <= MAX_DPI):
        return None
    return (y, x) if exif.get(ExifTag.Orientation) in (5, 6, 7, 8) else (x, y)


def serialize_xmp(metadata: Metadata) -> bytes:
    """Returns an XMP packet in UTF-8."""
    language_alternative = '<rdf:Alt><rdf:li xml:lang="x-default">{}</rdf:li></rdf:Alt>'
    properties = [
        ("Iptc4xmpExt:DigitalSourceType", "{}", metadata.source_type),
        ("xmp:CreatorTool", "{}", SOFTWARE),
        ("dc:creator", "<rdf:Seq><rdf:li>{}</rdf:li></rdf:Seq>", metadata.artist),
        ("dc:rights", language_alternative, metadata.copyright),
        ("dc:description", language_alternative, metadata.description),
    ]
    body = "".join(f"<{name}>{template.format(escape(text))}</{name}>" for name, template, text in properties if text)
    namespaces = " ".join(f'xmlns:{prefix}="{uri}"' for prefix, uri in XMP_NAMESPACES.items())
    return (
        '<?xpacket begin="\ufeff" id="W5M0MpCehiHzreSzNTczkc9d"?><x:xmpmeta xmlns:x="adobe:ns:meta/">'
        f'<rdf:RDF {namespaces}><rdf:Description rdf:about="">{body}</rdf:Description></rdf:RDF>'
        '</x:xmpmeta><?xpacket end="w"?>'
    ).encode()


def make_save_options(metadata: Metadata, image_format: str) -> dict[str, Any]:
    """Returns the keyword arguments of `Image.save` that write `metadata` to a JPEG or PNG file."""
    exif = Image.Exif()
    fields = {
        ExifTag.Software: SOFTWARE,
        ExifTag.Artist: metadata.artist,
        ExifTag.Copyright: metadata.copyright,
        ExifTag.ImageDescription: metadata.description,
    }
    exif.update({tag: text.encode() for tag, text in fields.items() if text})  # Pillow would reduce a str to ASCII
    options: dict[str, Any] = {"exif": exif} | ({"dpi": metadata.dpi} if metadata.dpi else {})
    if image_format == "JPEG":
        return options | {"xmp": serialize_xmp(metadata)}
    png_info = PngImagePlugin.PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", serialize_xmp(metadata).decode())
    return options | {"pnginfo": png_info}
