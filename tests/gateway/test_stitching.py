import pytest

from mmstitch import Embedding, Size, TokenizedPrompt
from mmstitch.errors import IncompatibleError
from mmstitch.types.results import Dtype, PlacedImage
from mmstitch_gateway.core.stitching import stitch


@pytest.mark.parametrize("shape", [(3, 8), (5, 8), (4, 16)])
def test_an_embedding_of_another_shape_than_was_laid_out_is_refused(shape):
    size = Size(9, 9)
    prompt = TokenizedPrompt([], (PlacedImage("a", size, size, {}, 4, ()),), embedding_width=8)
    embedding = Embedding("a", size, Dtype.FLOAT32, shape, "", b"")
    with pytest.raises(IncompatibleError, match=r"image 1: the tokenizer laid out \(4, 8\)"):
        stitch(prompt, {"a": embedding})
