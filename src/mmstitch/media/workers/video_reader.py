"""What a video worker does with a job."""

from mmstitch.media.video.decode import decode
from mmstitch.media.video.frames import as_stored, frame_bytes
from mmstitch.media.video.scan import scan
from mmstitch.media.workers.channel import Channel
from mmstitch.media.workers.protocol import Result, VideoJob
from mmstitch.media.workers.rlimits import memory_limit

JOB = VideoJob


def run(job: VideoJob, file: bytes, channel: Channel) -> Result:
    with memory_limit(job.memory_bytes):
        if job.video is None:
            return Result(video=scan(file))
        for index, frame in decode(file, job.video, job.frames):
            buffer = channel.pixels(frame_bytes(job.video))
            as_stored(buffer, job.video)[:] = frame
            channel.send(Result(frame=index))
    return Result()
