"""granite-docling's real weights, a page for it to convert, and what transformers makes of it."""

from functools import cache

from PIL import Image, ImageDraw

from mmstitch.errors import SetupError
from mmstitch.models.checkpoint import Checkpoint
from tests.support import needs
from tests.support.pictures import as_file
from tests.support.reference import Reference

MODEL = "ibm-granite/granite-docling-258M"
INSTRUCTION = "Convert this page to docling."
MAX_TOKENS = 300
TITLE = "Harbour Report"
LINES = ["The ferry made 412 crossings in March.", "Fog closed the harbour on two mornings."]
TABLE = [("Route", "Crossings"), ("North pier", "250"), ("Island", "162")]


def require_model():
    try:
        Checkpoint.open(MODEL).file("model.safetensors")
    except SetupError as error:
        needs.missing(str(error))
    return MODEL


@cache
def page():
    """A title, a paragraph and a table, on A4 at 100 pixels an inch."""
    image = Image.new("RGB", (827, 1169), "white")
    draw = ImageDraw.Draw(image)
    draw.text((80, 80), TITLE, "black", font_size=40)
    draw.multiline_text((80, 170), "\n".join(LINES), "black", font_size=22, spacing=10)
    for row, cells in enumerate(TABLE):
        for column, text in enumerate(cells):
            left, top = 80 + 240 * column, 300 + 50 * row
            draw.rectangle((left, top, left + 240, top + 50), outline="black")
            draw.text((left + 14, top + 12), text, "black", font_size=22)
    return as_file(image)


@cache
def expected():
    """transformers' prompt, its answer's IDs, and that answer's text with its markup."""
    reference = Reference(MODEL)
    options = {"do_sample": False, "max_new_tokens": MAX_TOKENS, "use_cache": True}
    ids, _ = reference.generate(INSTRUCTION, [page()], **options)
    tokenizer = reference.processor.tokenizer
    assert ids[-1] == tokenizer.eos_token_id
    return reference.token_ids(INSTRUCTION, [page()]), ids, tokenizer.decode(ids[:-1])
