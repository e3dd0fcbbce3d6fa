import pytest

from mmstitch import Chat, Size
from mmstitch.errors import InvalidImageError
from tests.support import checkpoints
from tests.support.pictures import png
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder, Tokenizing, open_model

SIZES = [(1, 1), (96, 96), (200, 67), (31, 300), (640, 480), (900, 2)]


async def assert_exact(folder, reference, sizes, **options):
    tokenize, embed = Tokenizing(folder, **options), Embedder(folder, **options)
    for size in sizes:
        image = png(*size)
        ids = tokenize(Chat.question("What?", 1), [image]).token_ids
        assert ids == reference.token_ids("What?", [image]), size
        assert relative_error(await embed(image), reference.embedding(image)) < FLOAT32_PARITY, size


@pytest.mark.parametrize("edge", [20, 32, 50, 130])
async def test_the_longest_edge_is_an_option(tiny, edge):
    reference = Reference(tiny, size={"longest_edge": edge})
    await assert_exact(tiny, reference, SIZES[:-1], longest_edge=edge)


async def test_splitting_can_be_switched_off(tiny):
    reference = Reference(tiny, do_image_splitting=False)
    await assert_exact(tiny, reference, SIZES, do_image_splitting="false")


@pytest.mark.parametrize("classes", ["Idefics3", "SmolVLM"])
async def test_a_tile_size_whose_positions_the_reference_rounds(tmp_path, classes):
    folder = checkpoints.idefics3(tmp_path, tile=50, patch=2, longest_edge=50, classes=classes)
    await assert_exact(folder, Reference(folder), [(64, 48)])


def test_a_strip_whose_short_side_vanishes_is_refused_as_in_the_reference(tmp_path):
    # 98 * (1 / 98) is just under 1 in floating point.
    folder = checkpoints.idefics3(tmp_path, tile=49, patch=7, longest_edge=98)
    with pytest.raises(ValueError, match=r"(?i)size|> 0"):
        Reference(folder).token_ids("", [png(1, 900)])
    with pytest.raises(InvalidImageError, match="1x900 is too thin"):
        open_model(folder).family.geometry.layout(Size(1, 900))
