"""A request past each default size limit, for each frontend, as costly to parse as it can be."""

import http.client
import io
import json
import resource
import struct
import zlib
from contextlib import closing, contextmanager

import grpc
from PIL import Image

from mmstitch.v1 import gateway_pb2 as pb
from mmstitch.v1 import image_pb2
from tests.support.pictures import png
from tests.support.processes import PATIENCE_SECONDS
from tests.support.vllm import user

MIB = 2**20
HEADROOM_BYTES = 768 * MIB  # what each service may grow by
SMALL = png(20, 9)


def announcing(width, height):
    """A small PNG with that size in its header."""
    out = io.BytesIO()
    Image.new("L", (1, 1)).save(out, "PNG")
    chunk = b"IHDR" + struct.pack(">II", width, height) + out.getvalue()[24:29]
    return out.getvalue()[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + out.getvalue()[33:]


def over_http(images=(), text="What?"):
    return json.dumps({"messages": [user(*images, text)], "max_tokens": 1}).encode()


def over_grpc(images=(), text="What?"):
    request = pb.GenerateRequest(images=[image_pb2.Image(data=image) for image in images])
    parts = [*({"image_index": index} for index in range(len(images))), {"text": text}]
    request.prompt.chat.messages.add(role="user", parts=parts)
    request.sampling.max_tokens = 1
    return request.SerializeToString()


def many_messages(frontend):
    if frontend is over_http:
        return b'{"messages": [' + b'{"role":"user"},' * (4 * MIB) + b"{}]}"
    request = pb.GenerateRequest()
    request.prompt.text = "\n\0" * (32 * MIB)  # the bytes of that many empty messages
    data, number = (
        request.SerializeToString(),
        request.prompt.DESCRIPTOR.fields_by_name["chat"].number,
    )
    return data[:5] + bytes([number << 3 | 2]) + data[6:]


def many_images(frontend):
    if frontend is over_http:
        return frontend([SMALL] * 65)
    return pb.GenerateRequest(images=[{}]).SerializeToString() * (32 * MIB)


# What the refusal must name, and the request.
CASES = {
    "image bytes": ("--max-image-bytes", lambda frontend: frontend([SMALL + bytes(64 * MIB)])),
    "image pixels": ("--max-image-pixels", lambda frontend: frontend([announcing(17_000, 16_000)])),
    "image side": ("--max-image-side", lambda frontend: frontend([announcing(200_001, 2)])),
    "images": ("--max-request-images", many_images),
    "request pixels": (
        "--max-request-pixels",
        lambda frontend: frontend([announcing(15_000, 15_000)] * 3),
    ),
    "request bytes": (str(256 * MIB), lambda frontend: frontend() + bytes(256 * MIB)),
    "text": ("--max-prompt-bytes", lambda frontend: frontend(text="a " * MIB)),
    "messages": ("--max-prompt-bytes", many_messages),
    "context": ("context of", lambda frontend: frontend([SMALL], "x " * 5000)),
}


def cap_memory(process):
    """From now on it may take only so much more. Linux alone has this call."""
    cap = process.memory_info().data + HEADROOM_BYTES
    resource.prlimit(process.pid, resource.RLIMIT_DATA, (cap, cap))


@contextmanager
def frontends(stack):
    """By its builder, a function for each frontend that sends a request, and returns its error."""
    with grpc.insecure_channel(stack.gateway, [("grpc.enable_http_proxy", 0)]) as channel:

        def post(body):
            # httpx copies the rest of a body after each write, which takes seconds at this size.
            connection = http.client.HTTPConnection("127.0.0.1", stack.port, PATIENCE_SECONDS)
            with closing(connection):
                connection.request("POST", "/v1/chat/completions", body)
                response = connection.getresponse()
                reply = json.load(response)
            assert response.status in (200, 400, 413), reply
            return reply.get("error", {}).get("message")

        def call(body):
            try:
                list(channel.unary_stream("/mmstitch.v1.GatewayService/Generate")(body))
            except grpc.RpcError as error:
                return error.details()
            return None

        yield {over_http: post, over_grpc: call}
