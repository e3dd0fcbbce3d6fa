"""The less usual formats, and scans whose pixels are not square."""

import random
import struct
import sys

import imagecodecs
import numpy as np
import pytest
from PIL import Image

from mmstitch.errors import InvalidImageError, LimitExceededError
from mmstitch.media.image.header import claimed_format
from mmstitch.media.intake import inspect
from mmstitch.media.kinds import HEAD_BYTES, is_video
from mmstitch.media.workers import jobs
from mmstitch.settings import Limits
from mmstitch.types.prompt import Image as Input
from mmstitch_cli.warm.names import is_image_name
from tests.support.pictures import FORMAT_SAMPLES, SAMPLES, as_file, picture, read_header, rgb

PICTURE = picture(48, 32)
PIXELS = np.asarray(PICTURE)
TWIN = Image.open(SAMPLES / "twins/colour.png").convert("RGB")


def sample(name):
    return (FORMAT_SAMPLES / name).read_bytes()


def psd(pixels):
    """Uncompressed and without layers."""
    height, width, channels = pixels.shape
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, channels, height, width, 8, 3)
    return header + bytes(14) + pixels.transpose(2, 0, 1).tobytes()


def jxl(pixels, **options):
    return bytes(imagecodecs.jpegxl_encode(pixels, lossless=True, effort=2, **options))


def with_alpha(alpha):
    return np.dstack([PIXELS, np.full(PIXELS.shape[:2], alpha, np.uint8)])


LOSSLESS = {
    "a.ico": as_file(PICTURE, "ICO", sizes=[(24, 16), (48, 32)]),
    "bitmap.ico": as_file(PICTURE.convert("RGBA"), "ICO", sizes=[(48, 32)], bitmap_format="bmp"),
    "a.jp2": as_file(PICTURE, "JPEG2000"),
    "a.j2k": as_file(PICTURE, "JPEG2000", no_jp2=True),
    "a.jxl": jxl(PIXELS),
    "container.jxl": jxl(PIXELS, usecontainer=True),
    "a.ppm": as_file(PICTURE, "PPM"),
    "16_bit.ppm": b"P6\n# a scan\n48 32\n65535\n"
    + (PIXELS.astype(int) * 257).astype(">u2").tobytes(),
    "a.tga": as_file(PICTURE, "TGA"),
    "rle.tga": as_file(PICTURE, "TGA", compression="tga_rle"),
    "unused_alpha.tga": as_file(Image.fromarray(with_alpha(0)), "TGA"),
    "a.psd": psd(PIXELS),
    "with_selection.psd": psd(with_alpha(9)),
    "a.qoi": as_file(PICTURE, "QOI"),
    "a.dds": as_file(PICTURE, "DDS"),
    "a.pcx": as_file(PICTURE, "PCX"),
    "a.sgi": as_file(PICTURE, "SGI"),
    "a.ras": struct.pack(">8I", 0x59A66A95, 48, 32, 24, PIXELS.size, 3, 0, 0) + PIXELS.tobytes(),
}


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_format_gives_its_size_and_then_its_pixels(name):
    data = LOSSLESS[name]
    header = read_header(data)
    assert (header.size, header.has_more_frames) == (PICTURE.size, False)
    np.testing.assert_array_equal(rgb(data), PIXELS)
    assert is_image_name(name)
    assert not is_video(data[:HEAD_BYTES])


@pytest.mark.parametrize("name", LOSSLESS)
def test_a_file_cut_short_is_refused_by_its_formats_name(name):
    data = LOSSLESS[name]
    with pytest.raises(InvalidImageError, match=r"^the [\w ]+ file is damaged or cut short"):
        rgb(data[: len(data) * 3 // 4])


@pytest.mark.parametrize(
    "name", ["scan.jp2", "photo.jxl", "from_jpeg_orient6.jxl", "lossy_with_profile.jxl"]
)
def test_a_drawing_is_the_drawing(name, decodes):
    assert read_header(sample(name)).size == TWIN.size
    assert decodes == []
    assert np.abs(rgb(sample(name)) - TWIN).mean() < 5


def test_an_icon_is_its_largest_picture_and_its_header_takes_no_decode(decodes):
    assert read_header(sample("icon.ico")).size == (64, 64)
    assert decodes == []
    assert np.abs(rgb(sample("icon.ico")) - TWIN.resize((64, 64))).mean() < 5


def test_a_16_bit_jpeg_xl_is_scaled():
    assert (
        np.abs(rgb(sample("ramp_16_bit.jxl"))[0, :, 0] - np.linspace(0, 0.58 * 255, 256)).max()
        < 0.51
    )


@pytest.mark.parametrize(("dtype", "bits"), [(np.uint16, 10), (np.uint16, 16), (np.float32, None)])
def test_a_jpeg_xl_in_linear_light_becomes_srgb(dtype, bits):
    light = np.full((8, 8, 3), 0.2159 * (2**bits - 1 if bits else 1))  # sRGB's 128
    assert (rgb(jxl(light.astype(dtype), bitspersample=bits)) == 128).all()


def test_an_animated_jpeg_xl_gives_its_first_frame():
    assert read_header(sample("animated.jxl")).has_more_frames
    assert np.abs(rgb(sample("animated.jxl")) - TWIN.resize((34, 22))).mean() < 3


@pytest.mark.parametrize(
    ("width", "height"),
    [(8, 8), (1, 1), (256, 128), (60, 50), (64, 48), (160, 90), (9000, 5), (3, 600)],
)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_jpeg_xl_of_any_size_and_channels_is_blended_over_white(width, height, channels):
    samples = np.random.default_rng(0).integers(0, 256, (height, width, channels), np.uint8)
    colour = samples[..., :3] if channels > 2 else samples[..., :1].repeat(3, axis=2)
    alpha = samples[..., -1:] / 255 if channels % 2 == 0 else 1
    pixels = rgb(jxl(samples, planar=False))
    assert pixels.shape == (height, width, 3)
    assert np.abs(pixels - (colour * alpha + 255 * (1 - alpha))).max() <= 0.51


@pytest.mark.parametrize(
    "data",
    [
        b"P5 1 1 65535\n\x80\x80",
        b"P5 1 1 1000\n\x01\xf6",
        b"P2 1 1 1000\n502\n",
        b"P2 1 1 255\n128\n",
    ],
)
def test_a_grey_pnm_is_scaled_by_its_largest_value(data):
    assert rgb(data).tolist() == [[[128] * 3]]


def test_text_and_garbage_are_no_image():
    texts = [
        b"Python is fun",
        b"P1 is urgent",
        b"\n\nhello",
        "ab".encode("utf-16-be") * 40,
        bytes(99),
    ]
    choose = random.Random(0)
    for data in [*texts, b"%!PS-Adobe-3.0 EPSF-3.0", *(choose.randbytes(64) for _ in range(3000))]:
        assert claimed_format(data) is None
        with pytest.raises(InvalidImageError, match=r"^not a JPEG, PNG, .* or TGA file$"):
            read_header(data)


def test_without_its_decoder_a_file_is_refused_with_the_extra_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    assert read_header(LOSSLESS["a.jxl"]).size == PICTURE.size
    with pytest.raises(InvalidImageError, match=r"install mmstitch\[encoder\]"):
        rgb(LOSSLESS["a.jxl"])


def test_a_worker_loads_the_further_decoders_within_its_limits():
    for name in ("photo.jxl", "hdr_pq.png", "ramp_hlg.heic", "jpeg_no_end_marker.jpg"):
        data = sample(name)
        header = jobs.read_header(data, cpu_seconds=2)
        with jobs.decode(data, header, base_cpu_seconds=5) as buffer:
            pixels = np.array(buffer).reshape(header.size.height, header.size.width, 4)
        np.testing.assert_array_equal(pixels[..., :3], rgb(data))


def test_a_faxs_circle_is_round():
    pixels = rgb(sample("fax_204x98dpi.tif"))
    assert pixels.shape == (2244, 1728, 3)
    rows, columns = np.nonzero(pixels[..., 0] < 128)
    assert np.ptp(rows) == pytest.approx(np.ptp(columns), rel=0.01)


@pytest.mark.parametrize("format", ["TIFF", "PNG", "JPEG"])
@pytest.mark.parametrize("dpi", [(200, 100), (100, 200)])
@pytest.mark.parametrize(("orientation", "turn"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_a_scan_is_stretched_along_its_stored_axis_and_then_turned(format, dpi, orientation, turn):
    stored = TWIN.rotate(turn, expand=True)
    stored = stored.resize((stored.width * dpi[0] // 200, stored.height * dpi[1] // 200))
    exif = Image.Exif()
    exif[274] = orientation
    pixels = rgb(as_file(stored, format, dpi=dpi, exif=exif, subsampling=0))
    assert pixels.shape == (TWIN.height, TWIN.width, 3)
    assert np.abs(pixels - TWIN).mean() < 8


@pytest.mark.parametrize(
    "dpi",
    [
        (300, 299),
        (204, 196),
        (72, 96),
        (300, 72),
        (96, 300),
        (1, 2),
        (0, 300),
        (100, 5000),
        (65535, 30000),
    ],
)
@pytest.mark.parametrize("format", ["TIFF", "PNG", "BMP"])
def test_a_senseless_or_nearly_equal_resolution_changes_nothing(format, dpi):
    np.testing.assert_array_equal(rgb(as_file(PICTURE, format, dpi=dpi)), PIXELS)


def test_the_limits_hold_for_the_stretched_size():
    with pytest.raises(LimitExceededError, match=f"{1728 * 2244} pixels"):
        inspect(Input(sample("fax_204x98dpi.tif")), Limits(max_image_pixels=2_000_000))
