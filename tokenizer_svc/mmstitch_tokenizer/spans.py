"""Turns a layout into token IDs, and puts those in place of the placeholders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby

from mmstitch.types.layout import Layout, Part, Rows, Text, Token
from mmstitch.types.results import Placement, Run
from mmstitch.types.video import VideoLayout
from mmstitch_tokenizer.escaping import TextSegment
from mmstitch_tokenizer.placeholders import Slot, Unexpanded
from mmstitch_tokenizer.vocabulary import Vocabulary


@dataclass(frozen=True)
class Span:
    """One image's tokens, without the text around them. Runs' offsets count from its start."""

    ids: list[int]
    runs: list[Run]


def build_span(layout: Layout | VideoLayout, vocabulary: Vocabulary, row_token_id: int) -> Span:
    """Tokenize a layout. Each embedding row takes one position, which holds `row_token_id`."""
    ids: list[int] = []
    runs: list[Run] = []
    next_row = 0
    for kind, parts in groupby(_without_surrounding_text(layout.parts), type):
        if kind is Text:
            # Added tokens stand on both sides, and tokenizers cut there. So encoding the text
            # behind any added token gives what encoding the whole prompt would.
            text = "".join(part.text for part in parts if isinstance(part, Text))
            previous = vocabulary.spelling(ids[-1])
            ids += vocabulary.encode([TextSegment(f"{previous}{text}")])[1:]
            continue
        for part in parts:
            if isinstance(part, Token):
                ids.append(vocabulary.added_id(part.spelling))
            elif isinstance(part, Rows) and part.count:
                run = Run(
                    offset=len(ids),
                    length=part.count,
                    first_row=next_row,
                    role=part.role,
                    position_grid=part.position_grid,
                    bidirectional=part.bidirectional,
                    position_times=part.position_times,
                )
                runs.append(run)
                ids += [row_token_id] * part.count
                next_row += part.count
    return Span(ids, runs)


def _without_surrounding_text(parts: Sequence[Part]) -> list[Part]:
    inner = list(dropwhile(lambda part: isinstance(part, Text), parts))
    while isinstance(inner[-1], Text):
        inner.pop()
    return inner


def expand(prompt: Unexpanded, spans: Sequence[Span]) -> tuple[list[int], list[list[Placement]]]:
    """The prompt's token IDs, and the placements of each image."""
    ids: list[int] = []
    placements: list[list[Placement]] = [[] for _ in spans]
    for item in prompt:
        if isinstance(item, Slot):
            span = spans[item.image]
            offset = len(ids)
            runs = tuple(replace(run, offset=run.offset + offset) for run in span.runs)
            placements[item.image].append(Placement(offset, len(span.ids), runs))
            ids += span.ids
        else:
            ids.append(item)
    return ids, placements
