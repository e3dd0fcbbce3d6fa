"""`make bench`: a running mmstitch beside transformers, on the same photos, in float32."""

import argparse
import platform
import shutil
import statistics
from contextlib import ExitStack
from functools import partial

import psutil
import torch
import transformers

from bench.measure import interleaved, photo
from mmstitch import CacheResult, Client, Image
from tests.support.pictures import opened, sha256
from tests.support.processes import Process, RedisServer, up
from tests.support.reference import Reference, relative_error

QUESTION = "What is in this picture?"


def row(work: str, ours: float, peer: str, theirs: float, target: float) -> None:
    ratio = theirs / ours
    verdict = "met" if ratio >= target else "MISSED"
    print(
        f"{work:<30}{ours:>9.1f} ms   {peer:<24}{theirs:>9.1f} ms"
        f"{ratio:>9.2f}x   target {target:g}x: {verdict}",
        flush=True,
    )


def tokenizer_memory(stack: Process, moment: str) -> None:
    (child,) = (p for p in psutil.Process(stack.pid).children() if "tokenizer" in p.cmdline())
    megabytes = child.memory_info().rss / 1e6
    verdict = "met" if megabytes < 200 else "MISSED"
    print(f"Tokenizer service, {moment}: {megabytes:.0f} MB resident; target 200 MB: {verdict}")


def tokenizing(client: Client, reference: Reference, photos: list[bytes]) -> None:
    def ours(data: bytes) -> list[int]:
        return client.tokenize(QUESTION, [data]).token_ids

    def theirs(data: bytes) -> list[int]:
        return reference.token_ids(QUESTION, [data])

    if ours(photos[0]) != theirs(photos[0]):
        raise SystemExit("the token IDs differ")
    times = interleaved({"ours": ours, "theirs": theirs}, photos[1:])
    row("Tokenize, over gRPC", times["ours"], "transformers' processor", times["theirs"], 20)


def prepare(client: Client, expected: CacheResult, image: bytes | Image) -> object:
    prepared = client.prepare(QUESTION, [image])
    if (source := prepared.images[0].cache) != expected:
        raise SystemExit(f"meant to measure a {expected}, but got a {source}")
    return prepared.embeddings[0].numpy()


def cold_encode(client: Client, reference: Reference, photos: list[bytes]) -> float:
    @torch.inference_mode()
    def theirs(data: bytes) -> torch.Tensor:
        pixels = reference.processor.image_processor([opened(data)], return_tensors="pt")
        return reference.model.get_image_features(**pixels).pooler_output[0]

    ours = partial(prepare, client, CacheResult.MISS)
    error = relative_error(ours(photos[0]), theirs(photos[0]))  # this also warms both up
    times = interleaved({"ours": ours, "theirs": theirs}, photos[1:])
    row("Cold encode, over gRPC", times["ours"], "its processor and tower", times["theirs"], 1)
    print(f"  relative error against transformers: {error:.1e}")
    return times["ours"]


def hits(client: Client, tier: CacheResult, photos: list[bytes], cold: float) -> None:
    named = {data: Image(sha256=sha256(data)) for data in photos}
    sides = {
        "from the file": partial(prepare, client, tier),
        "from its hash": lambda data: prepare(client, tier, named[data]),
    }
    for name, milliseconds in interleaved(sides, photos * 10).items():
        row(f"Hit in {tier}, {name}", milliseconds, "our cold encode", cold, 100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--encodes", type=int, default=4, help="cold encodes on each side")
    arguments = parser.parse_args()

    transformers.logging.disable_progress_bar()
    reference = Reference(arguments.model)
    photos = [photo(seed) for seed in range(max(12, arguments.encodes + 1))]
    encoded = photos[: arguments.encodes + 1]
    print(
        f"{arguments.model}, float32, on the CPU ({platform.machine()}, "
        f"{torch.get_num_threads()} threads), torch {torch.__version__}, "
        f"transformers {transformers.__version__}\n"
        f"Medians over 12 MP JPEGs of {statistics.mean(map(len, photos)) / 1e6:.1f} MB\n"
    )
    with ExitStack() as held:
        flags = ["--backend", "none"]
        if program := shutil.which("redis-server") or shutil.which("valkey-server"):
            flags += ["--redis-url", held.enter_context(RedisServer(program)).url]
        start = partial(up, arguments.model, *flags, CUDA_VISIBLE_DEVICES="")

        with start() as stack, Client(stack.gateway) as client:
            tokenizer_memory(stack, "idle")
            tokenizing(client, reference, photos)
            cold = cold_encode(client, reference, encoded)
            hits(client, CacheResult.MEMORY, encoded, cold)
            tokenizer_memory(stack, "idle after use")
        if program:
            with start("--memory-cache-bytes", 0) as stack, Client(stack.gateway) as client:
                hits(client, CacheResult.REDIS, encoded, cold)
        else:
            print("Hit in redis: not measured, because no redis-server is installed")


main()
