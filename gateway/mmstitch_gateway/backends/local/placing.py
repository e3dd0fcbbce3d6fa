"""Shows a transformers model a prompt's images: their rows, positions and attention."""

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
    prompt, runs = prepared.prompt, prepared.prompt.runs
    ids = torch.tensor([prompt.token_ids])
    is_image, is_bidirectional = torch.zeros_like(ids, dtype=torch.bool), torch.zeros_like(ids)
    for _, run in runs:
        is_image[0, run.offset : run.offset + run.length] = True
        is_bidirectional[0, run.offset : run.offset + run.length] = run.bidirectional

    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    if is_bidirectional.any():
        inputs["token_type_ids"] = is_bidirectional
    if any(run.position_grid for _, run in runs):
        # transformers takes the plain index, for its mask, ahead of the three axes.
        axes = [torch.arange(ids.shape[1])[None], torch.from_numpy(prompt.position_ids())]
        inputs["position_ids"] = torch.cat(axes)[:, None]

    with ExitStack() as hooks:
        if runs:
            embeddings = [torch.from_numpy(e.numpy()) for e in prepared.embeddings]
            rows = torch.cat([embeddings[i][run.first_row :][: run.length] for i, run in runs])
            levels = rows.to(model.device, model.dtype).chunk(prompt.embedding_levels, dim=1)
            _hook(model, is_image.to(model.device), levels, hooks)
        yield {name: tensor.to(model.device) for name, tensor in inputs.items()}


def _hook(
    model: Any, is_image: torch.Tensor, levels: tuple[torch.Tensor, ...], hooks: ExitStack
) -> None:
    length = is_image.shape[1]

    def holds_prompt(states: torch.Tensor) -> bool:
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
