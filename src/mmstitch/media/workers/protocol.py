"""What a service and its media worker say to each other, as lines of JSON on a socket.

The service sends a `Job`, and then the file. The worker answers STARTED, and later a `Result`.
"""

from pydantic import BaseModel

from mmstitch.media.image.header import Header

STARTED = b"\n"  # the worker has the file, so a crash from here on is the file's doing


class Job(BaseModel):
    """One file to read, and what that may cost."""

    file_bytes: int
    cpu_seconds: float
    memory_bytes: int  # beyond what the worker holds when it starts on the file
    # Without a header, the job is to read it. With one, it is to decode into the pixel buffer.
    header: Header | None = None


class Result(BaseModel):
    """How a job ended, if the worker survived it."""

    header: Header | None = None
    problem: str | None = None  # what is wrong with the file
    is_out_of_memory: bool = False
    is_last: bool = False  # the worker has grown, and is to be replaced


def to_line(message: Job | Result) -> bytes:
    return message.model_dump_json().encode() + b"\n"
