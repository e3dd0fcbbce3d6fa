"""Feeds a prompt's images to a transformers model: their embeddings, positions and attention."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from mmstitch.types.results import PreparedPrompt


@contextmanager
def placed(model: Any, prepared: PreparedPrompt) -> Iterator[dict[str, torch.Tensor]]:
    """The inputs for `generate`, which must run inside this context.

    The rows go in by hooks, not as `inputs_embeds`: some models read the prompt again in the midst
    of an answer (Phi-3, when it outgrows its short context), and would then lose the images.
    """
    prompt = prepared.prompt
    runs = prompt.runs
    ids = torch.tensor([prompt.token_ids])  # (1, length), as are the two masks
    is_image = torch.zeros_like(ids, dtype=torch.bool)
    is_bidirectional = torch.zeros_like(ids)
    for _, run in runs:
        positions = slice(run.offset, run.offset + run.length)
        is_image[0, positions] = True
        is_bidirectional[0, positions] = run.bidirectional

    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if is_bidirectional.any():
        # transformers' newer classes take the mask under another name.
        is_newer = "mm_token_type_ids" in inspect.signature(model.forward).parameters
        inputs["mm_token_type_ids" if is_newer else "token_type_ids"] = is_bidirectional
    if any(run.position_grid for _, run in runs):
        # M-RoPE. transformers takes the plain index, for its mask, ahead of the three axes.
        plain_index = torch.arange(ids.shape[1])[None]  # (1, length)
        axes = torch.from_numpy(prompt.position_ids())  # (3, length)
        inputs["position_ids"] = torch.cat([plain_index, axes])[:, None]  # (4, 1, length)

    with ExitStack() as hooks:
        if runs:
            rows = _image_rows(prepared).to(model.device, model.dtype)
            # (image positions, levels * hidden) -> levels of (image positions, hidden)
            levels = rows.chunk(prompt.embedding_levels, dim=1)
            _hook(model, is_image.to(model.device), levels, hooks)
        yield {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _image_rows(prepared: PreparedPrompt) -> torch.Tensor:
    """The embedding rows of all the image positions, in the prompt's order."""
    embeddings = [torch.from_numpy(embedding.numpy()) for embedding in prepared.embeddings]
    rows = [
        embeddings[image_index][run.first_row : run.first_row + run.length]
        for image_index, run in prepared.prompt.runs
    ]
    return torch.cat(rows)


def _hook(
    model: Any, is_image: torch.Tensor, levels: tuple[torch.Tensor, ...], hooks: ExitStack
) -> None:
    """Level 0 replaces the input embeddings. Level n is added after layer n - 1 (DeepStack)."""
    length = is_image.shape[1]

    def holds_prompt(states: torch.Tensor) -> bool:
        # (batch, positions, hidden). A decoding step has one position.
        return states.ndim == 3 and states.shape[1] >= max(2, length)

    def place(_: Any, __: Any, states: torch.Tensor) -> None:
        if holds_prompt(states):
            states[:, :length][is_image] = levels[0]

    hooks.enter_context(model.get_input_embeddings().register_forward_hook(place))
    for index, level in enumerate(levels[1:]):

        def add(_: Any, __: Any, states: torch.Tensor, level: torch.Tensor = level) -> None:
            if holds_prompt(states):
                states[:, :length][is_image] += level

        for layer in model.get_decoder().layers[index : index + 1]:
            hooks.enter_context(layer.register_forward_hook(add))
