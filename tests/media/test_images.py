import numpy as np
import pytest
from PIL import Image

from mmstitch import Image as Input
from mmstitch import Size
from mmstitch.errors import InvalidImageError, InvalidRequestError, LimitExceededError
from mmstitch.runtime.inspector import inspect_files
from mmstitch.settings import Limits
from tests.support.pictures import (
    MANIFEST,
    SAMPLES,
    as_file,
    decode,
    picture,
    png,
    read_header,
    sha256,
)

GOOD = [name for name, sample in MANIFEST.items() if sample["expect"] == "ok"]
BROKEN = [name for name in MANIFEST if name not in GOOD]


@pytest.mark.parametrize("name", GOOD)
def test_a_sample_gives_its_size_without_decoding_and_then_its_twins_pixels(name, decodes):
    sample, data = MANIFEST[name], (SAMPLES / name).read_bytes()
    header = read_header(data)
    assert header.size == (sample["width"], sample["height"])
    assert decodes == []
    pixels = decode(data, header)[..., :3].astype(float)
    twin = np.asarray(Image.open(SAMPLES / sample["twin"]).convert("RGB"), float)
    assert np.abs(pixels - twin).mean() <= sample["tolerance"]


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_sample_is_a_client_error(name):
    data = (SAMPLES / name).read_bytes()
    with pytest.raises(InvalidImageError, match=r"empty|cut short|not a JPEG"):
        decode(data, read_header(data))


def test_further_frames_are_reported():
    more = {name for name in GOOD if read_header((SAMPLES / name).read_bytes()).has_more_frames}
    assert more == {name for name in GOOD if any(w in name for w in ("animated", "pages", "mpo"))}


def test_a_format_that_pillow_reads_but_we_do_not_list_is_refused():
    with pytest.raises(InvalidImageError, match="not a JPEG"):
        read_header(as_file(picture(8, 8), "EPS"))


@pytest.mark.parametrize(
    ("limit", "value"),
    [
        ("max_image_bytes", 100),
        ("max_image_pixels", 599),
        ("max_request_images", 1),
        ("max_request_pixels", 1199),
    ],
)
def test_a_limit_is_named_when_it_is_passed(limit, value, decodes):
    with pytest.raises(LimitExceededError, match=limit.replace("_", "-")):
        inspect_files([Input(png(30, 20))] * 2, Limits(**{limit: value}))
    assert decodes == []


def test_a_200_megapixel_header_is_within_the_default_limits():
    data = as_file(Image.new("1", (16320, 12240)))
    assert inspect_files([Input(data)], Limits())[0].size == (16320, 12240)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (Input(png(4, 3), sha256="0" * 64), "its bytes hash to"),
        (Input(png(4, 3), size=Size(3, 4)), "displayed at 4x3"),
        (Input(sha256="abc"), "64 hexadecimal digits"),
        (Input(size=Size(0, 4)), "empty"),
        (Input(), "no bytes, hash or size"),
    ],
)
def test_a_false_claim_names_its_image(image, cause):
    with pytest.raises(InvalidRequestError, match=f"image 2: .*{cause}"):
        inspect_files([Input(png(2, 2)), image], Limits())


def test_a_hash_may_be_in_capitals():
    data = png(4, 3)
    assert inspect_files([Input(data, sha256(data).upper())], Limits())[0].sha256 == sha256(data)
