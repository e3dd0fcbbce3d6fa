"""PQ and HLG pictures, against the figures of ITU-R BT.2100, BT.2408, BT.2390 and BT.2087."""

import imagecodecs
import numpy as np
import pytest

from tests.support.pictures import FORMAT_SAMPLES, opened, png_chunk, rgb, with_first_chunk

BT709, BT2020, P3 = 1, 9, 12
SRGB, PQ, HLG = 13, 16, 18
WHITE = {PQ: 0.5807, HLG: 0.75}  # BT.2408's reference white, 203 nits
GREY_CARD = {PQ: 0.38, HLG: 0.38}  # and its grey card, 26 nits
# What tests/data/image_formats/generate.py encodes.
RAMP = np.tile(np.linspace(0, 0.58, 256)[None, :, None], (64, 1, 3))


def hdr_png(signal, transfer, primaries=BT2020, is_full_range=True):
    samples = np.rint(np.array(signal, ndmin=3) * 65535).astype(np.uint16)
    cicp = png_chunk(b"cICP", bytes([primaries, transfer, 0, is_full_range]))
    return with_first_chunk(bytes(imagecodecs.png_encode(samples)), cicp)


def greys(*signals):
    return [[signal] * 3 for signal in signals]


def pq(nits):
    power = (np.asarray(nits) / 10_000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375


def srgb(light):
    return 255 * np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)


def linear(shades):
    signal = shades / 255
    return np.where(signal < 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def test_a_red_and_white_picture_is_red_and_white():
    pixels = rgb((FORMAT_SAMPLES / "hdr_pq.png").read_bytes())
    assert np.abs(pixels[0, 0] - (255, 0, 0)).max() <= 8
    assert pixels[0, -1].min() >= 254


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_reference_white_is_white_and_a_grey_card_keeps_its_share(transfer):
    (pixels,) = rgb(hdr_png(greys(0, GREY_CARD[transfer], WHITE[transfer]), transfer))
    assert np.abs(pixels - greys(0, srgb(26 / 203), 255)).max() <= 1


@pytest.mark.parametrize(
    ("primaries", "from_bt709"),
    [
        (BT709, np.eye(3)),
        (BT2020, [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]),
        (P3, [[0.8225, 0.1775, 0], [0.0332, 0.9668, 0], [0.0171, 0.0724, 0.9105]]),
    ],
)
def test_an_sdr_picture_that_was_put_into_pq_comes_back(primaries, from_bt709):
    original = np.random.default_rng(0).integers(0, 256, (20, 20, 3))
    signal = pq(203 * linear(original) @ np.transpose(from_bt709))
    assert np.abs(rgb(hdr_png(signal, PQ, primaries)) - original).max() <= 1


def test_an_sdr_picture_that_was_put_into_hlg_comes_back():
    original = np.random.default_rng(0).integers(1, 256, (20, 20, 3))
    display = linear(original) * 203 / 1000
    luminance = display @ [[0.2126], [0.7152], [0.0722]]
    scene = display * luminance ** (1 / 1.2 - 1)  # the gamma is on luminance, not on each channel
    bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    assert np.abs(rgb(hdr_png(signal, HLG, BT709)) - original).max() <= 1


@pytest.mark.parametrize("peak", [400, 1000, 4000])
def test_highlights_are_compressed_by_the_eetf_and_not_clipped(peak):
    nits = np.array([1, 10, 26, 100, 203, peak / 1.5, peak, peak])
    (pixels,) = rgb(hdr_png(greys(*pq(nits)), PQ))
    signal, largest = pq(nits) / pq(peak), pq(203) / pq(peak)
    knee = 1.5 * largest - 0.5
    t = (signal - knee) / (1 - knee)
    spline = (
        (2 * t**3 - 3 * t**2 + 1) * knee
        + (t**3 - 2 * t**2 + t) * (1 - knee)
        + (-2 * t**3 + 3 * t**2) * largest
    )
    expected = np.where(signal < knee, signal, spline) * pq(peak)
    light = np.linspace(0, 1, 100_000)
    assert np.abs(pixels[:, 0] - srgb(np.interp(expected, pq(203 * light), light))).max() <= 1


def test_one_glint_does_not_darken_the_picture():
    signal = np.full((64, 64, 3), WHITE[PQ])
    signal[5, 5] = 1
    assert rgb(hdr_png(signal, PQ)).min() >= 254


def test_narrow_range_and_alpha_are_applied():
    black, white = 16 / 256, (16 + 219 * WHITE[PQ]) / 256
    signal = [[black] * 3 + [1], [white] * 3 + [1], [black] * 3 + [0.2]]
    assert rgb(hdr_png(signal, PQ, is_full_range=False)).tolist() == [greys(0, 255, 204)]


@pytest.mark.parametrize(("name", "transfer"), [("pq", PQ), ("hlg", HLG)])
@pytest.mark.parametrize("format", ["jxl", "heic", 8, 10, 12])
def test_every_format_gives_what_png_gives(format, name, transfer):
    if isinstance(format, int):  # an AVIF of so many bits
        samples = np.rint(RAMP * (2**format - 1)).astype(np.uint8 if format == 8 else np.uint16)
        options = {"primaries": BT2020, "transfer": transfer, "speed": 10, "level": 100}
        data = bytes(imagecodecs.avif_encode(samples, bitspersample=format, **options))
    else:
        data = (FORMAT_SAMPLES / f"ramp_{name}.{format}").read_bytes()
    # A step of an 8-bit PQ signal is up to four shades, so a tolerance of 1 shows the full depth.
    assert np.abs(rgb(data) - rgb(hdr_png(RAMP, transfer))).max() <= (3 if format == 8 else 1)


@pytest.mark.parametrize("primaries", [BT709, P3, BT2020])
def test_an_sdr_picture_keeps_its_samples_whatever_its_primaries(primaries):
    signal = np.random.default_rng(0).random((16, 16, 3))
    samples = np.rint(signal * 1023).astype(np.uint16)
    avif = imagecodecs.avif_encode(
        samples, bitspersample=10, primaries=primaries, transfer=SRGB, speed=10
    )
    for data in (hdr_png(signal, SRGB, primaries), bytes(avif)):
        np.testing.assert_array_equal(rgb(data), opened(data))
