"""Each trap of image reading as a kind: over formats, orientations and depths."""

import io
import random
import struct
import zlib

import numpy as np
import png as pypng
import pytest
from PIL import Image, PngImagePlugin

from mmstitch.errors import InvalidImageError, InvalidRequestError
from mmstitch.media.intake import inspect
from mmstitch.settings import Limits
from mmstitch.types.prompt import Image as Input
from tests.support.pictures import as_file, damaged_samples, decode, png_over_white
from tests.support.resizing import IS_PILLOW_13

UPRIGHT = np.kron(
    np.array(
        [[[250, 0, 0], [0, 250, 0], [0, 0, 250]], [[9, 9, 9], [250, 250, 0], [130] * 3]], np.uint8
    ),
    np.ones((16, 16, 1), np.uint8),
)
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def seen(data, **limits):
    header = inspect(Input(data), Limits(**limits)).header
    pixels = decode(data, header)
    assert pixels.shape == (header.size.height, header.size.width, 4)
    assert pixels.dtype == np.uint8
    return pixels[..., :3].astype(float)


def exif(orientation):
    tags = Image.Exif()
    tags[274] = orientation
    return tags.tobytes()


def xmp(orientation):
    return f'<x:xmpmeta><rdf:Description tiff:Orientation="{orientation}"/></x:xmpmeta>'.encode()


def with_last_chunk(data, kind, body):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    return data[:-12] + chunk + data[-12:]


def raw_profile(orientation):
    tags = exif(orientation)
    return b"Raw profile type exif\0\0" + zlib.compress(
        f"\nexif\n{len(tags)}\n{tags.hex()}\n".encode()
    )


def animated(image):
    return as_file(image, save_all=True, append_images=[image.rotate(180)])


WAYS = {
    **{
        f"{format} EXIF": lambda image, o, format=format: as_file(image, format, exif=exif(o))
        for format in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF")
    },
    "JPEG XMP": lambda image, o: as_file(image, "JPEG", xmp=xmp(o)),
    "WebP XMP": lambda image, o: as_file(image, "WEBP", xmp=xmp(o)),
    "TIFF XMP": lambda image, o: as_file(image, "TIFF", tiffinfo={700: xmp(o)}),
    "TIFF LZW": lambda image, o: as_file(image, "TIFF", exif=exif(o), compression="tiff_lzw"),
    "MPO": lambda image, o: as_file(
        image, "MPO", exif=exif(o), save_all=True, append_images=[image.resize((8, 8))]
    ),
    "PNG late EXIF": lambda image, o: with_last_chunk(as_file(image), b"eXIf", exif(o)[6:]),
    "PNG late XMP": lambda image, o: with_last_chunk(
        as_file(image), b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp(o)
    ),
    "PNG late raw profile": lambda image, o: with_last_chunk(
        as_file(image), b"zTXt", raw_profile(o)
    ),
    "APNG late EXIF": lambda image, o: with_last_chunk(animated(image), b"eXIf", exif(o)[6:]),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_orientation_comes_out_upright(way):
    for orientation, stored in STORED.items():
        pixels = seen(WAYS[way](Image.fromarray(stored), orientation))
        assert pixels.shape == UPRIGHT.shape, orientation
        assert np.abs(pixels - UPRIGHT).mean() < 12, orientation


@pytest.mark.parametrize("mode", ["L", "I;16"])
def test_an_uncompressed_grey_tiff_comes_out_upright(mode):
    for orientation, stored in STORED.items():
        grey = stored[..., 0] if mode == "L" else stored[..., 0].astype(np.uint16) * 257
        pixels = seen(as_file(Image.fromarray(grey), "TIFF", exif=exif(orientation)))
        np.testing.assert_array_equal(pixels[..., 0], UPRIGHT[..., 0])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("tags", [b"Exif\0\0garbage!", exif(6)[:17], exif(0), exif(9)])
def test_unreadable_or_senseless_exif_leaves_the_picture_as_stored(format, tags):
    pixels = seen(as_file(Image.fromarray(UPRIGHT), format, exif=tags, dpi=(72, 72)))
    assert np.abs(pixels - UPRIGHT).mean() < 12


@pytest.mark.parametrize(
    ("channels", "depth", "keyed"),
    [(1, depth, keyed) for depth in (1, 2, 4, 8, 16) for keyed in (False, True)]
    + [(3, depth, keyed) for depth in (8, 16) for keyed in (False, True)]
    + [(channels, depth, False) for channels in (2, 4) for depth in (8, 16)],
)
def test_every_png_depth_is_scaled_and_its_transparency_is_white(channels, depth, keyed):
    samples = np.random.default_rng(0).integers(0, 2**depth, (6, 5, channels))
    samples[0, :2] = 0 if depth == 1 else 2**depth * 3 // 10
    writer = pypng.Writer(
        5,
        6,
        greyscale=channels < 3,
        alpha=channels in (2, 4),
        bitdepth=depth,
        transparent=tuple(samples[0, 0].tolist()) if keyed else None,
    )
    writer.write(out := io.BytesIO(), samples.reshape(6, -1).tolist())
    assert np.abs(seen(out.getvalue()) - png_over_white(out.getvalue())).max() <= 2


def test_a_16_bit_scan_in_which_zero_is_white_is_not_inverted():
    data = as_file(Image.fromarray(np.full((4, 4), 257 * 55, np.uint16)), "TIFF")
    data = data.replace(struct.pack("<HHIH", 262, 3, 1, 1), struct.pack("<HHIH", 262, 3, 1, 0))
    assert (seen(data) == 200).all()


def test_a_png_with_megabytes_of_editing_history_is_read():
    history = PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "<rdf:li>ancestor</rdf:li>" * 200_000, zip=True)
    np.testing.assert_array_equal(seen(as_file(Image.fromarray(UPRIGHT), pnginfo=history)), UPRIGHT)


@pytest.mark.skipif(not IS_PILLOW_13, reason="an older Pillow has no reader for it")
def test_premultiplied_grey_is_blended_over_white():
    data = as_file(Image.new("LA", (4, 4), (50, 100)), "TIFF")
    premultiplied = data.replace(*(struct.pack("<HHIH", 338, 3, 1, kind) for kind in (2, 1)))
    assert np.abs(seen(premultiplied) - (50 + 255 - 100)).max() <= 1


def test_a_raw_file_is_not_answered_from_its_preview():
    with pytest.raises(InvalidImageError, match="camera raw"):
        seen(as_file(Image.new("RGB", (16, 12)), "TIFF", tiffinfo={254: 1, 330: (8,)}))


def test_floating_point_samples_are_refused_in_our_words():
    with pytest.raises(InvalidImageError, match="8 or 16 bits"):
        seen(as_file(Image.new("F", (4, 4)), "TIFF"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "GIF", "BMP", "WebP", "AVIF", "TIFF"])
def test_a_file_cut_short_is_refused_in_our_words(format):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8)
    data = as_file(Image.fromarray(noise), format)
    with pytest.raises(InvalidImageError, match=f"^the {format} file is damaged or cut short"):
        seen(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("mode", ["RGB", "RGBA"])
def test_a_png_without_pixel_data_is_refused_and_not_taken_for_blank(mode):
    data = as_file(Image.new(mode, (8, 8)))
    signature_and_header, end = data[:33], data[-12:]
    with pytest.raises(InvalidImageError, match=r"^the PNG file is damaged or cut short"):
        seen(signature_and_header + end)


def test_a_jpeg_without_a_scan_is_refused_and_not_taken_for_black():
    data = as_file(Image.fromarray(UPRIGHT), "JPEG")
    headers, _, _ = data.partition(b"\xff\xda")
    with pytest.raises(InvalidImageError, match=r"^the JPEG file is damaged or cut short"):
        seen(headers + b"\xff\xd9")


def test_a_damaged_sample_gives_a_picture_of_its_headers_size_or_a_client_error():
    outcomes = set()
    for data in damaged_samples(random.Random(0), 3000):
        try:
            seen(data, max_image_pixels=1_000_000)
            outcomes.add("picture")
        except InvalidRequestError:
            outcomes.add("error")
    assert outcomes == {"picture", "error"}
