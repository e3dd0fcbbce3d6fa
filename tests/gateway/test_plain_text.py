"""Text to IDs and back, with no template and no images."""

import pytest
import transformers

from mmstitch import Chat, Message, errors
from tests.support.reference import Reference
from tests.support.services import as_caller

TEXT = "<s>What is in <image>, señor?\n"


async def test_text_and_ids_convert_as_the_models_own_tokenizer_converts_them(services, checkpoint):
    folder = checkpoint("llava_next")  # whose tokenizer adds a BOS
    core = await services.core(folder, backend="none")
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    with as_caller():
        for add in (False, True):
            ids = reference.encode(TEXT, add_special_tokens=add)
            assert await core.encode_text(TEXT, add_special_tokens=add) == ids
        assert ids[:2] == [reference.bos_token_id] * 2
        decoded = await core.decode_tokens(ids)
        assert decoded.text == reference.decode(ids)
        assert decoded.tokens == reference.convert_ids_to_tokens(ids)

        for bad in (-1, len(reference), 2**70):
            with pytest.raises(errors.InvalidRequestError, match="outside the vocabulary"):
                await core.decode_tokens([bad])
        with pytest.raises(errors.InvalidRequestError, match="surrogate"):
            await core.encode_text("\ud83d", add_special_tokens=True)
        with pytest.raises(errors.LimitExceededError, match="--max-prompt-bytes"):
            await core.encode_text("a" * 2**21, add_special_tokens=True)


@pytest.mark.parametrize("name", ["gemma3", "qwen2_vl"])
async def test_add_special_tokens_treats_a_rendered_chat_as_the_tokenizer_treats_any_text(
    services, checkpoint, name
):
    client = (await services.gateway(checkpoint(name), backend="none")).client
    reference = Reference(checkpoint(name))
    for add in (False, True):
        chat = Chat([Message("user", "What?")], add_special_tokens=add)
        ids = reference.processor.tokenizer.encode(reference.text(chat), add_special_tokens=add)
        assert (await client.tokenize(chat)).token_ids == ids
    assert (ids[0] == ids[1]) == (name == "gemma3")
