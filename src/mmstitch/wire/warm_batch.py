"""A WarmBatch call on the wire: its limit, and each image's report or error."""

from collections.abc import Iterable, Sized

from mmstitch.errors import LimitExceededError
from mmstitch.types.results import ImageReport, WarmResult
from mmstitch.v1 import cache_pb2, image_pb2
from mmstitch.wire.results import report_from_proto, report_to_proto
from mmstitch.wire.status import error_with_reason

MAX_BATCH_IMAGES = 64


def check_batch_size(images: Sized) -> None:
    if len(images) > MAX_BATCH_IMAGES:
        raise LimitExceededError(
            f"a batch has at most {MAX_BATCH_IMAGES} images, not {len(images)}"
        )


def result_to_proto(result: WarmResult) -> cache_pb2.WarmResult:
    if isinstance(result, ImageReport):
        return cache_pb2.WarmResult(report=report_to_proto(result))
    failure = cache_pb2.ImageFailure(reason=result.reason, message=str(result))
    return cache_pb2.WarmResult(failure=failure)


def results_from_proto(
    results: Iterable[cache_pb2.WarmResult], sent: Iterable[image_pb2.Image]
) -> list[WarmResult]:
    return [
        report_from_proto(result.report)
        if result.HasField("report")
        else error_with_reason(result.failure.reason, result.failure.message, [image.sha256])
        for result, image in zip(results, sent, strict=True)
    ]
