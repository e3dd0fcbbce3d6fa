"""Reads Mistral's tekken.json, with mistral-common, which is an optional dependency."""

from importlib.util import find_spec
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from mmstitch.errors import SetupError
from mmstitch.models.mistral_layout import TEKKEN_FILE, MistralCheckpoint


def load_mistral_tokenizer(checkpoint: MistralCheckpoint) -> Any:
    """mistral-common's `MistralTokenizer`, which has the vocabulary and the chat format."""
    if find_spec("mistral_common") is None:
        raise SetupError("Mistral's layout needs mistral-common: install mmstitch[mistral]")
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

    path = checkpoint.file(TEKKEN_FILE)
    try:
        return MistralTokenizer.from_file(path)
    except Exception as error:  # it checks the file with assertions and plain lookups
        cause = f"{type(error).__name__}: {error}"[:300]
        raise SetupError(f"mistral-common cannot load {path}: {cause}") from None


def convert_tekken(checkpoint: MistralCheckpoint) -> Tokenizer:
    """The vocabulary as a `tokenizers` one, for raw text and for turning IDs into text."""
    tekken = load_mistral_tokenizer(checkpoint).instruct_tokenizer.tokenizer
    from mistral_common.tokens.tokenizers.base import SpecialTokenPolicy

    # The special tokens have the first IDs. Each of the others stands for some bytes.
    special = [_as_text(tekken.id_to_piece(i)) for i in range(tekken.num_special_tokens)]
    characters = _byte_characters()
    pieces = {}
    for token_id in range(len(special), tekken.n_words):
        data = tekken.id_to_byte_piece(token_id, SpecialTokenPolicy.KEEP)
        pieces[data.decode("latin-1").translate(characters)] = token_id
    vocabulary = pieces | {spelling: i for i, spelling in enumerate(special)}
    tokenizer = Tokenizer(models.BPE(vocabulary, _merges(pieces), ignore_merges=True))
    tokenizer.add_special_tokens([AddedToken(spelling, normalized=False) for spelling in special])
    tokenizer.pre_tokenizer = split_then_bytes(checkpoint.tekken["config"]["pattern"])
    tokenizer.decoder = decoders.ByteLevel()
    bos = special[tekken.bos_id]
    tokenizer.post_processor = processors.TemplateProcessing(
        f"{bos} $A", special_tokens=[(bos, tekken.bos_id)]
    )
    return tokenizer


def split_then_bytes(pattern: str) -> pre_tokenizers.PreTokenizer:
    """Tekken's pre-tokenizer: it cuts text into words by a pattern, and spells them in bytes."""
    split = pre_tokenizers.Split(Regex(pattern), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([split, to_bytes])


def _as_text(spelling: Any) -> str:
    """Where the file does not list its special tokens, mistral-common gives members of an enum."""
    return str(getattr(spelling, "value", spelling))


def _byte_characters() -> dict[int, str]:
    """The character for each byte that a byte-level vocabulary does not write as itself."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    unprintable = [byte for byte in range(256) if chr(byte) not in alphabet]
    stand_ins = [character for character in alphabet if ord(character) >= 256]
    return dict(zip(unprintable, stand_ins, strict=True))


def _merges(pieces: dict[str, int]) -> list[tuple[str, str]]:
    """Tekken joins any two pieces that make a piece, and the one with the lowest ID first."""
    merges = []
    for piece in pieces:  # in the order of their IDs
        halves = ((piece[:cut], piece[cut:]) for cut in range(1, len(piece)))
        merges += [(left, right) for left, right in halves if left in pieces and right in pieces]
    return merges
