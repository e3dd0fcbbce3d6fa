"""Replies on the wire. Our enums' members are named as the protos' values, less the prefix."""

from mmstitch.types.layout import Grid, RowRole
from mmstitch.types.results import (
    CacheResult,
    FinishReason,
    ImageReport,
    PlacedImage,
    Placement,
    Run,
    Summary,
    TextDelta,
    TokenizedPrompt,
)
from mmstitch.v1 import embedding_pb2, gateway_pb2, image_pb2, prompt_pb2
from mmstitch.wire.prompts import size_from_proto, size_to_proto

_ROLES = {image_pb2.RowRole.Value(f"ROW_ROLE_{role.name}"): role for role in RowRole}
_CACHE_RESULTS = {embedding_pb2.CacheResult.Value(f"CACHE_RESULT_{r.name}"): r for r in CacheResult}
_FINISHES = {gateway_pb2.FinishReason.Value(f"FINISH_REASON_{r.name}"): r for r in FinishReason}


def tokenized_to_proto(prompt: TokenizedPrompt) -> prompt_pb2.TokenizedPrompt:
    return prompt_pb2.TokenizedPrompt(
        token_ids=prompt.token_ids,
        images=map(_placed_to_proto, prompt.images),
        embedding_width=prompt.embedding_width,
        embedding_levels=prompt.embedding_levels,
    )


def tokenized_from_proto(prompt: prompt_pb2.TokenizedPrompt) -> TokenizedPrompt:
    images = tuple(map(_placed_from_proto, prompt.images))
    return TokenizedPrompt(
        list(prompt.token_ids), images, prompt.embedding_width, prompt.embedding_levels
    )


def report_to_proto(report: ImageReport) -> embedding_pb2.ImageReport:
    return embedding_pb2.ImageReport(
        sha256=report.sha256,
        cache=embedding_pb2.CacheResult.Value(f"CACHE_RESULT_{report.cache.name}"),
        pieces=report.pieces,
        pieces_encoded=report.pieces_encoded,
        timings_ms=report.timings_ms,
        has_more_frames=report.has_more_frames,
    )


def report_from_proto(report: embedding_pb2.ImageReport) -> ImageReport:
    return ImageReport(
        report.sha256,
        _CACHE_RESULTS[report.cache],
        report.pieces,
        report.pieces_encoded,
        dict(report.timings_ms),
        report.has_more_frames,
    )


def generated_to_proto(event: TextDelta | Summary) -> gateway_pb2.GenerateResponse:
    if isinstance(event, TextDelta):
        delta = gateway_pb2.TextDelta(text=event.text, token_ids=event.token_ids)
        return gateway_pb2.GenerateResponse(delta=delta)
    summary = gateway_pb2.GenerateSummary(
        finish_reason=gateway_pb2.FinishReason.Value(f"FINISH_REASON_{event.finish_reason.name}"),
        prompt_tokens=event.prompt_tokens,
        completion_tokens=event.completion_tokens,
        images=map(report_to_proto, event.images),
        timings_ms=event.timings_ms,
    )
    return gateway_pb2.GenerateResponse(summary=summary)


def generated_from_proto(response: gateway_pb2.GenerateResponse) -> TextDelta | Summary:
    if not response.HasField("summary"):
        return TextDelta(response.delta.text, list(response.delta.token_ids))
    summary = response.summary
    return Summary(
        _FINISHES[summary.finish_reason],
        summary.prompt_tokens,
        summary.completion_tokens,
        tuple(map(report_from_proto, summary.images)),
        dict(summary.timings_ms),
    )


def _placed_to_proto(image: PlacedImage) -> image_pb2.PlacedImage:
    proto = image_pb2.PlacedImage(
        sha256=image.sha256 or "",
        size=size_to_proto(image.size),
        canvas=size_to_proto(image.canvas),
        grids={name: _grid_to_proto(grid) for name, grid in image.grids.items()},
        embedding_count=image.embedding_count,
        has_more_frames=image.has_more_frames,
    )
    for placement in image.placements:
        runs = map(_run_to_proto, placement.runs)
        proto.placements.add(offset=placement.offset, length=placement.length, runs=runs)
    return proto


def _run_to_proto(run: Run) -> image_pb2.Run:
    return image_pb2.Run(
        offset=run.offset,
        length=run.length,
        first_row=run.first_row,
        role=image_pb2.RowRole.Value(f"ROW_ROLE_{run.role.name}"),
        position_grid=_grid_to_proto(run.position_grid) if run.position_grid else None,
        bidirectional=run.bidirectional,
    )


def _grid_to_proto(grid: Grid) -> image_pb2.Grid:
    return image_pb2.Grid(rows=grid.rows, columns=grid.columns)


def _placed_from_proto(image: image_pb2.PlacedImage) -> PlacedImage:
    return PlacedImage(
        image.sha256 or None,
        size_from_proto(image.size),
        size_from_proto(image.canvas),
        {name: Grid(grid.rows, grid.columns) for name, grid in image.grids.items()},
        image.embedding_count,
        tuple(map(_placement_from_proto, image.placements)),
        image.has_more_frames,
    )


def _placement_from_proto(placement: image_pb2.Placement) -> Placement:
    runs = map(_run_from_proto, placement.runs)
    return Placement(placement.offset, placement.length, tuple(runs))


def _run_from_proto(run: image_pb2.Run) -> Run:
    cells = run.position_grid
    grid = Grid(cells.rows, cells.columns) if run.HasField("position_grid") else None
    return Run(run.offset, run.length, run.first_row, _ROLES[run.role], grid, run.bidirectional)
