"""A file that has all its pixels gives its clean twin's. One that lacks any is refused."""

import io
import re
import struct
import zlib

import numpy as np
import png as pypng
import pytest
from PIL import Image

from mmstitch.errors import InvalidImageError
from tests.support.pictures import (
    FORMAT_SAMPLES,
    SAMPLES,
    as_file,
    opened,
    picture,
    png_chunk,
    rgb,
    with_first_chunk,
)

PICTURE = picture(45, 37)
EXIF = Image.Exif()
EXIF[274] = 6
TURNED = {"exif": EXIF.tobytes()}
XMP = {"xmp": b"<x:xmpmeta>about it</x:xmpmeta>"}
JPEGS = {
    "baseline": as_file(PICTURE, "JPEG", **TURNED),
    "progressive": as_file(PICTURE, "JPEG", progressive=True, **TURNED),
    "restarts": as_file(PICTURE, "JPEG", restart_marker_rows=1),
    "grey": as_file(PICTURE.convert("L"), "JPEG"),
    "CMYK": as_file(PICTURE.convert("CMYK"), "JPEG"),
}
PNGS = {
    "RGB": as_file(PICTURE, **TURNED),
    "palette": as_file(PICTURE.quantize(16), transparency=3),
    "interlaced": (SAMPLES / "png_interlaced.png").read_bytes(),
}


def put(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def flipped(data, offset):
    return put(data, offset, bytes([data[offset] ^ 0x55]))


def assert_refused(data):
    with pytest.raises(InvalidImageError, match="damaged or cut short"):
        rgb(data)


def with_segment(jpeg, marker, body, length_error=0):
    length = struct.pack(">H", len(body) + 2 + length_error)
    return jpeg[:2] + bytes([0xFF, marker]) + length + body + jpeg[2:]


def with_pixel_data(png, change):
    """The PNG with its zlib stream changed, under a correct CRC."""
    chunks = list(pypng.Reader(bytes=png).chunks())
    stream = b"".join(body for kind, body in chunks if kind == b"IDAT")
    before = png[: png.index(b"IDAT") - 4]
    return before + png_chunk(b"IDAT", change(stream)) + png_chunk(b"IEND", b"")


def with_tag(tiff, tag, field):
    """The TIFF with another value, or another offset, in a tag of its first directory."""
    (directory,) = struct.unpack_from("<I", tiff, 4)
    entries = range(directory + 2, len(tiff), 12)
    entry = next(start for start in entries if tiff.startswith(struct.pack("<H", tag), start))
    return put(tiff, entry + 8, struct.pack("<I", field))


JPEG_DAMAGE = {
    "no end marker": lambda data: data[:-2],
    "half an end marker": lambda data: data[:-1],
    "zeros for an end marker": lambda data: data[:-2] + bytes(500),
    "short JFIF": lambda data: with_segment(data, 0xE0, b"JFIF\0"),
    "short Adobe": lambda data: with_segment(data, 0xEE, b"Adobe"),
    "short ICC": lambda data: with_segment(data, 0xE2, b"ICC_PROFILE\0"),
    "garbage for Photoshop": lambda data: with_segment(data, 0xED, b"Photoshop 3.0\08BIM\4\4\xff"),
    "garbage for MPO": lambda data: with_segment(data, 0xE2, b"MPF\0garbage"),
    "comment past the end": lambda data: with_segment(data, 0xFE, b"hello", 60_000),
}
PNG_DAMAGE = {
    "no IEND": lambda data: data[:-12],
    "half an IEND": lambda data: data[:-6],
    "garbage for IEND": lambda data: data[:-12] + b"\xfe" * 30,
    "cut in the trailer": lambda data: data[:-18],
    "wrong trailer": lambda data: with_pixel_data(data, lambda stream: stream[:-4] + bytes(4)),
    "no trailer": lambda data: with_pixel_data(data, lambda stream: stream[:-4]),
    "flipped trailer": lambda data: flipped(data, len(data) - 17),
    "wrong CRC": lambda data: with_first_chunk(data, png_chunk(b"tEXt", b"a\0b")[:-4] + bytes(4)),
    "wrong length": lambda data: with_first_chunk(data, put(png_chunk(b"tEXt", b"a\0b"), 2, b"\1")),
    "cut text at the end": lambda data: data[:-12] + png_chunk(b"tEXt", b"a\0" + b"b" * 50)[:30],
    **{
        f"garbage in {kind}": lambda data, kind=kind: with_first_chunk(
            data, png_chunk(kind.encode(), b"a\0\7")
        )
        for kind in ("iCCP", "zTXt", "iTXt", "pHYs", "gAMA", "cHRM", "cICP", "acTL", "eXIf")
    },
}


@pytest.mark.parametrize("damage", JPEG_DAMAGE)
def test_a_damaged_jpeg_gives_its_twins_pixels(damage):
    for kind, clean in JPEGS.items():
        np.testing.assert_array_equal(rgb(JPEG_DAMAGE[damage](clean)), rgb(clean), kind)


@pytest.mark.parametrize("damage", PNG_DAMAGE)
def test_a_damaged_png_gives_its_twins_pixels(damage):
    for kind, clean in PNGS.items():
        np.testing.assert_array_equal(rgb(PNG_DAMAGE[damage](clean)), rgb(clean), kind)


WEBP = as_file(PICTURE, "WEBP", **TURNED, **XMP)  # it ends with XMP of an odd length
LOSSLESS_WEBP = as_file(PICTURE, "WEBP", lossless=True)
GIF = as_file(PICTURE.quantize(16), "GIF", comment=b"about it", transparency=3)
BMP = as_file(PICTURE, "BMP")
TIFF = as_file(PICTURE, "TIFF", compression="tiff_lzw", description="about this picture")
RAW_TIFF = as_file(PICTURE, "TIFF", description="about this picture", icc_profile=bytes(40))
AVIF = as_file(PICTURE, "AVIF", exif=b"Exif\0\0II*\0\x08\0\0\0\1\0\x28\1\3\0\1\0\0\0\2" + bytes(7))
HEIC = (SAMPLES / "heic_orient6.heic").read_bytes()
JP2 = as_file(PICTURE, "JPEG2000")
JXL = (FORMAT_SAMPLES / "from_jpeg_orient6.jxl").read_bytes()
OTHERS = {
    "WebP too long": (WEBP, put(WEBP, 4, struct.pack("<I", len(WEBP) + 100))),
    "WebP of no length": (LOSSLESS_WEBP, put(LOSSLESS_WEBP, 4, bytes(4))),
    "WebP picture too long": (LOSSLESS_WEBP, flipped(LOSSLESS_WEBP, 18)),
    "WebP without padding": (WEBP, WEBP[:-1]),
    "WebP cut in its XMP": (WEBP, WEBP[:-9]),
    "GIF without a trailer": (GIF, GIF[:-1]),
    "GIF without its last terminator": (GIF, GIF[:-2]),
    "GIF comment too long": (GIF, GIF.replace(b"\x08about", b"\xf0about")),
    "BMP of wrong lengths": (BMP, put(put(BMP, 2, b"\1\0\0\0"), 34, b"\xff\xff\xff\0")),
    "BMP without padding": (BMP, BMP[:-1]),
    "TIFF strip too long": (TIFF, with_tag(TIFF, 279, 10**6)),
    "TIFF strip too short": (TIFF, with_tag(TIFF, 279, 100)),
    "TIFF strip of no length": (TIFF, with_tag(TIFF, 279, 0)),
    "TIFF text out of the file": (TIFF, with_tag(TIFF, 270, 10**6)),
    "raw TIFF text out of the file": (RAW_TIFF, with_tag(RAW_TIFF, 270, 10**6)),
    "raw TIFF profile out of the file": (RAW_TIFF, with_tag(RAW_TIFF, 34675, 10**6)),
    "AVIF with garbage for EXIF": (AVIF, AVIF.replace(b"II*\0", b"????")),
    "AVIF too long": (AVIF, flipped(AVIF, AVIF.index(b"mdat") - 3)),
    "HEIC item garbled": (HEIC, HEIC.replace(b"Exif", b"Exi\x93", 1)),  # would crash pi-heif
    "HEIC too long": (HEIC, flipped(HEIC, HEIC.index(b"mdat") - 3)),
    "JPEG 2000 without an end marker": (JP2, JP2[:-2]),
    "JPEG XL cut in its metadata": (JXL, JXL + b"\0\0\1\0xml <x:xmp"),
}


@pytest.mark.parametrize("damage", OTHERS)
def test_a_damaged_file_of_another_format_gives_its_twins_pixels(damage):
    clean, damaged = OTHERS[damage]
    assert damaged != clean
    np.testing.assert_array_equal(rgb(damaged), rgb(clean))


@pytest.mark.parametrize(
    ("name", "error"), [("jpeg_no_end_marker.jpg", 6), ("png_bad_crc_in_phys.png", 0)]
)
def test_a_damaged_drawing_is_the_drawing(name, error):
    twin = Image.open(SAMPLES / "twins/colour.png").convert("RGB")
    assert np.abs(rgb((FORMAT_SAMPLES / name).read_bytes()) - twin).mean() <= error


@pytest.mark.parametrize("kind", JPEGS)
def test_a_jpeg_that_is_cut_anywhere_is_refused(kind):
    data = JPEGS[kind]
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xda\xd0-\xd7]", data)]
    for end in [*markers, *range(100, len(data) - 3, 41), len(data) - 4]:
        assert_refused(data[:end])


@pytest.mark.parametrize("kind", ["baseline", "restarts", "grey", "CMYK"])
def test_a_cut_jpeg_with_an_end_marker_is_not_filled_with_grey(kind):
    data = JPEGS[kind]
    scan = data.index(b"\xff\xda")
    assert_refused(data[: (scan + len(data)) // 2] + b"\xff\xd9")


def test_a_picture_in_the_shade_that_would_fill_a_gap_is_read():
    assert (rgb(as_file(Image.new("RGB", (20, 20), (128,) * 3), "JPEG")) == 128).all()
    assert (rgb(as_file(Image.new("L", (20, 20), 0x5B))) == 0x5B).all()


@pytest.mark.parametrize("interlace", [False, True])
@pytest.mark.parametrize(("width", "height"), [(9, 7), (9, 8), (9, 1), (8, 1), (1, 5)])
@pytest.mark.parametrize(("channels", "depth"), [(1, 1), (1, 8), (1, 16), (3, 8), (4, 8)])
def test_a_png_whose_sound_stream_lacks_its_last_row_is_refused(
    channels, depth, width, height, interlace
):
    writer = pypng.Writer(
        width,
        height,
        greyscale=channels == 1,
        alpha=channels == 4,
        bitdepth=depth,
        interlace=interlace,
    )
    writer.write(out := io.BytesIO(), [[1] * width * channels] * height)
    assert rgb(out.getvalue()).shape == (height, width, 3)
    last_row_pixels = width // 2 if interlace and height == 1 else width
    row_bytes = 1 + (last_row_pixels * channels * depth + 7) // 8
    assert_refused(
        with_pixel_data(
            out.getvalue(), lambda data: zlib.compress(zlib.decompress(data)[:-row_bytes])
        )
    )


def test_a_png_whose_pixels_or_palette_are_damaged_is_refused():
    stored = as_file(PICTURE, compress_level=0)
    assert_refused(flipped(stored, len(stored) - 30))
    assert_refused(flipped(PNGS["palette"], PNGS["palette"].index(b"PLTE") + 9))
    for lost in range(21, 26):
        assert_refused(stored[:-lost])


@pytest.mark.parametrize(
    "data", [LOSSLESS_WEBP, as_file(PICTURE, "WEBP"), GIF, RAW_TIFF, AVIF, JP2, JXL], ids=len
)
def test_no_repair_makes_up_the_end_of_a_cut_file(data):
    whole = rgb(data)
    for lost in (3, 4, 8, 20, 100, len(data) // 3):
        try:
            pixels = rgb(data[:-lost])
        except InvalidImageError:
            continue
        assert lost < 20
        np.testing.assert_array_equal(pixels, whole)


def test_a_clean_file_keeps_pillows_pixels():
    for data in (JPEGS["restarts"], LOSSLESS_WEBP, BMP, TIFF, JP2):
        np.testing.assert_array_equal(rgb(data), opened(data))


def test_a_pcx_that_is_cut_in_its_palette_is_refused_and_a_grey_one_needs_none():
    assert_refused(as_file(PICTURE.quantize(200), "PCX")[:-5])
    grey = as_file(PICTURE.convert("L"), "PCX")
    for data in (grey, put(grey, 68, b"\2\0")[:-769]):
        np.testing.assert_array_equal(rgb(data), PICTURE.convert("L").convert("RGB"))
