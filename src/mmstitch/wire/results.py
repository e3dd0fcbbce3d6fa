"""Replies on the wire."""

from dataclasses import replace

from mmstitch.types.layout import Grid
from mmstitch.types.results import (
    CacheTier,
    ImageReport,
    PlacedImage,
    Placement,
    Run,
    Summary,
    TextDelta,
    TokenizedPrompt,
)
from mmstitch.v1 import embedding_pb2, gateway_pb2, image_pb2, prompt_pb2, video_pb2
from mmstitch.wire.enums import CACHE_RESULTS, FINISH_REASONS, ROW_ROLES
from mmstitch.wire.prompts import size_from_proto, size_to_proto
from mmstitch.wire.videos import plan_from_proto, plan_to_proto


def tokenized_to_proto(prompt: TokenizedPrompt) -> prompt_pb2.TokenizedPrompt:
    return prompt_pb2.TokenizedPrompt(
        token_ids=prompt.token_ids,
        images=map(_placed_to_proto, prompt.images),
        videos=map(_placed_video_to_proto, prompt.videos),
        embedding_width=prompt.embedding_width,
        embedding_levels=prompt.embedding_levels,
    )


def tokenized_from_proto(prompt: prompt_pb2.TokenizedPrompt) -> TokenizedPrompt:
    return TokenizedPrompt(
        token_ids=list(prompt.token_ids),
        images=tuple(map(_placed_from_proto, prompt.images)),
        videos=tuple(map(_placed_video_from_proto, prompt.videos)),
        embedding_width=prompt.embedding_width,
        embedding_levels=prompt.embedding_levels,
    )


def report_to_proto(report: ImageReport) -> embedding_pb2.ImageReport:
    return embedding_pb2.ImageReport(
        sha256=report.sha256,
        cache=CACHE_RESULTS.to_proto(report.cache),
        pieces=report.pieces,
        pieces_encoded=report.pieces_encoded,
        timings_ms=report.timings_ms,
        has_more_frames=report.has_more_frames,
        tier=report.tier,
    )


def report_from_proto(report: embedding_pb2.ImageReport) -> ImageReport:
    cache = CACHE_RESULTS.from_proto(report.cache)
    return ImageReport(
        sha256=report.sha256,
        cache=cache,
        tier=CacheTier.named(report.tier or cache),
        pieces=report.pieces,
        pieces_encoded=report.pieces_encoded,
        timings_ms=dict(report.timings_ms),
        has_more_frames=report.has_more_frames,
    )


def generated_to_proto(event: TextDelta | Summary) -> gateway_pb2.GenerateResponse:
    if isinstance(event, TextDelta):
        delta = gateway_pb2.TextDelta(text=event.text, token_ids=event.token_ids)
        return gateway_pb2.GenerateResponse(delta=delta)
    summary = gateway_pb2.GenerateSummary(
        finish_reason=FINISH_REASONS.to_proto(event.finish_reason),
        prompt_tokens=event.prompt_tokens,
        completion_tokens=event.completion_tokens,
        images=map(report_to_proto, event.images),
        videos=map(report_to_proto, event.videos),
        timings_ms=event.timings_ms,
    )
    return gateway_pb2.GenerateResponse(summary=summary)


def generated_from_proto(response: gateway_pb2.GenerateResponse) -> TextDelta | Summary | None:
    """None for a kind of event that only a newer release knows."""
    if response.HasField("delta"):
        return TextDelta(response.delta.text, list(response.delta.token_ids))
    if not response.HasField("summary"):
        return None
    summary = response.summary
    return Summary(
        finish_reason=FINISH_REASONS.from_proto(summary.finish_reason),
        prompt_tokens=summary.prompt_tokens,
        completion_tokens=summary.completion_tokens,
        images=tuple(map(report_from_proto, summary.images)),
        videos=tuple(map(report_from_proto, summary.videos)),
        timings_ms=dict(summary.timings_ms),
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


def _placed_video_to_proto(video: PlacedImage) -> video_pb2.PlacedVideo:
    assert video.plan is not None
    return video_pb2.PlacedVideo(placed=_placed_to_proto(video), plan=plan_to_proto(video.plan))


def _placed_video_from_proto(video: video_pb2.PlacedVideo) -> PlacedImage:
    return replace(_placed_from_proto(video.placed), plan=plan_from_proto(video.plan))


def _run_to_proto(run: Run) -> image_pb2.Run:
    return image_pb2.Run(
        offset=run.offset,
        length=run.length,
        first_row=run.first_row,
        role=ROW_ROLES.to_proto(run.role),
        position_grid=_grid_to_proto(run.position_grid) if run.position_grid else None,
        bidirectional=run.bidirectional,
        position_times=run.position_times,
    )


def _grid_to_proto(grid: Grid) -> image_pb2.Grid:
    return image_pb2.Grid(rows=grid.rows, columns=grid.columns)


def _grid_from_proto(grid: image_pb2.Grid) -> Grid:
    return Grid(grid.rows, grid.columns)


def _placed_from_proto(image: image_pb2.PlacedImage) -> PlacedImage:
    return PlacedImage(
        sha256=image.sha256 or None,
        size=size_from_proto(image.size),
        canvas=size_from_proto(image.canvas),
        grids={name: _grid_from_proto(grid) for name, grid in image.grids.items()},
        embedding_count=image.embedding_count,
        placements=tuple(map(_placement_from_proto, image.placements)),
        has_more_frames=image.has_more_frames,
    )


def _placement_from_proto(placement: image_pb2.Placement) -> Placement:
    runs = map(_run_from_proto, placement.runs)
    return Placement(placement.offset, placement.length, tuple(runs))


def _run_from_proto(run: image_pb2.Run) -> Run:
    has_grid = run.HasField("position_grid")
    return Run(
        offset=run.offset,
        length=run.length,
        first_row=run.first_row,
        role=ROW_ROLES.from_proto(run.role),
        position_grid=_grid_from_proto(run.position_grid) if has_grid else None,
        bidirectional=run.bidirectional,
        position_times=tuple(run.position_times),
    )
