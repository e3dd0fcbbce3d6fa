import pytest

from mmstitch import (
    Chat,
    Embedding,
    ImagePart,
    Message,
    MmstitchError,
    RawText,
    Sampling,
    Size,
    TokenIds,
    ToolCall,
)
from mmstitch.errors import InvalidRequestError
from mmstitch.types.results import Dtype
from mmstitch.v1 import prompt_pb2
from mmstitch.wire import prompts
from mmstitch.wire.embeddings import EmbeddingAssembler, chunks_of, header_of

CHAT = Chat(
    [
        Message("user", [ImagePart(0), "", "text"], name="n"),
        Message("assistant", "", (ToolCall("id", "f", {"b": 1, "a": 2.0}),)),
        Message("tool", "result", tool_call_id="id"),
    ],
    tools=[{"z": 1, "a": [1, 1.0]}],
    template_arguments={"thinking": False},
    add_generation_prompt=False,
)


@pytest.mark.parametrize("prompt", [CHAT, RawText(""), TokenIds([0, 5])])
def test_a_prompt_keeps_its_key_order_and_number_types(prompt):
    assert repr(prompts.prompt_from_proto(prompts.prompt_to_proto(prompt))) == repr(prompt)


def test_zero_and_unset_sampling_fields_stay_apart():
    sampling = Sampling(temperature=0.0, seed=0, stop=("x",))
    assert prompts.sampling_from_proto(prompts.sampling_to_proto(sampling)) == sampling


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({}, "no prompt"),
        ({"chat": {"tools_json": ["{"]}}, "tool definition is not JSON"),
        ({"chat": {"template_arguments_json": "[]"}}, "not a JSON object"),
        ({"chat": {"messages": [{"role": "end"}]}}, "role is one of"),
        ({"chat": {"messages": [{"role": "user", "text": "a", "parts": [{}]}]}}, "not both"),
    ],
)
def test_a_malformed_prompt_names_its_fault(fields, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        prompts.prompt_from_proto(prompt_pb2.Prompt(**fields))


def test_an_embedding_needs_all_its_chunks_in_order():
    data = bytes(range(256)) * 10000
    embedding = Embedding("a" * 64, Size(2, 1), Dtype.FLOAT16, (1280, 1000), "key", data)
    first, second, third = chunks_of(embedding.sha256, data)
    assembler = EmbeddingAssembler(header_of(embedding))
    assembler.add(first)
    with pytest.raises(MmstitchError, match="out of order"):
        assembler.add(third)
    assembler.add(second)
    with pytest.raises(MmstitchError, match="bytes arrived"):
        assembler.finish()
    assembler.add(third)
    assert assembler.finish() == embedding
