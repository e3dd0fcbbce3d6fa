"""Tokenizing, cold encodes and hits, over gRPC."""

from collections.abc import Sequence
from functools import partial
from itertools import product

import grpc
import psutil
import torch

from bench.arithmetic import counting_operations, matrix_rate
from bench.inputs import CHAT, QUESTION, chat_body, post, screenshot
from bench.measure import interleaved
from bench.options import Options
from bench.report import Report, verdict
from mmstitch import CacheResult, Chat, Client, Image, PreparedPrompt, Size
from mmstitch.media.image.pixels import from_pillow
from mmstitch.v1.tokenizer_pb2 import TokenizeRequest
from mmstitch.v1.tokenizer_pb2_grpc import TokenizerServiceStub
from mmstitch.wire.prompts import prompt_to_proto
from mmstitch_cli.bench.photos import photo
from mmstitch_encoder.picture import Picture
from tests.support.pictures import opened, sha256
from tests.support.processes import Process
from tests.support.reference import FLOAT32_PARITY, Reference, relative_error
from tests.support.services import Embedder
from tests.support.vllm import user


def run(options: Options, report: Report) -> None:
    reference = Reference(options.model)
    photos = [photo(options.seed + index) for index in range(options.samples + 1)]
    with options.up("--backend", "none") as stack, Client(stack.gateway) as client:
        children = psutil.Process(stack.pid).children()
        (tokenizer,) = (child for child in children if "tokenizer" in child.cmdline())
        print(f"The tokenizer idles at {tokenizer.memory_info().rss / 1e6:.0f} MB resident")
        _tokenizing(stack, client, reference, options, report)
        cold = _cold_encode(client, reference, photos, options, report)
        _hits(client, CacheResult.MEMORY, photos, cold, report)
        _edited_screenshots(client, options, report)
    flags = ("--backend", "none", "--memory-cache-bytes", 0)
    with options.up(*flags) as stack, Client(stack.gateway) as client:
        _hits(client, CacheResult.REDIS, photos, cold, report)


def _tokenizing(
    stack: Process, client: Client, reference: Reference, options: Options, report: Report
) -> None:
    first, *photos = (photo(options.seed + 100 + index) for index in range(22))
    channel = grpc.insecure_channel(f"127.0.0.1:{stack.port + 2}", [("grpc.enable_http_proxy", 0)])
    stub, prompt = TokenizerServiceStub(channel), prompt_to_proto(Chat.question(QUESTION, 1))

    def at_tokenizer(data: bytes) -> Sequence[int]:
        request = TokenizeRequest(prompt=prompt, images=[{"data": data}])
        return stub.Tokenize(request).prompt.token_ids

    ours = {
        "Tokenize, at the tokenizer": at_tokenizer,
        "Tokenize, through the gateway": lambda data: client.tokenize(QUESTION, [data]).token_ids,
    }
    peers = {"transformers' processor": lambda data: reference.token_ids(QUESTION, [data])}
    if url := options.render_url:
        bodies = {p: chat_body([user(p, QUESTION)], mm_payload="none") for p in (first, *photos)}
        peers["vLLM's render"] = lambda data: post(f"{url}{CHAT}/render", bodies[data])["token_ids"]
    sides = ours | peers
    with channel:
        if len({tuple(side(first)) for side in sides.values()}) > 1:
            raise SystemExit("the token IDs differ")
        times = interleaved(sides, photos)
    for peer, work in product(peers, ours):
        report.row(work, times[work], peer, times[peer], 30 if "vLLM" in peer else None)


def _prepare(client: Client, expected: CacheResult, image: bytes | Image) -> PreparedPrompt:
    prepared = client.prepare(QUESTION, [image])
    if (source := prepared.images[0].cache) != expected:
        raise SystemExit(f"meant to measure a {expected}, but got a {source}")
    return prepared


def _cold_encode(
    client: Client, reference: Reference, photos: list[bytes], options: Options, report: Report
) -> float:
    @torch.inference_mode()
    def theirs(data: bytes) -> torch.Tensor:
        pixels = reference.processor.image_processor([opened(data)], return_tensors="pt")
        return reference.model.get_image_features(**pixels).pooler_output[0]

    ours, rates = partial(_prepare, client, CacheResult.MISS), []
    error = relative_error(ours(photos[0]).embeddings[0].numpy(), theirs(photos[0]))
    if not error < FLOAT32_PARITY:
        raise SystemExit(f"no parity: the error is {error:.1e}")
    sides = {"ours": ours, "theirs": theirs}
    sides["rate"] = lambda _: rates.append(matrix_rate("cpu", "float32"))
    times = interleaved(sides, photos[1:])
    report.row("Cold encode", times["ours"], "transformers", times["theirs"], 1.1)

    pipeline, picture = Embedder(options.model).pipeline, opened(photos[0])
    layout = pipeline.model.family.geometry.layout(size := Size(*picture.size))
    with counting_operations() as counts, torch.inference_mode():
        for piece in pipeline.tower.split(Picture(from_pillow(picture)), layout):
            pipeline.tower.encode([piece])
    rate = sorted(rates)[len(rates) // 2]
    share = sum(counts) / (times["ours"] / 1000) / rate
    print(
        f"  {sum(counts) / 1e12:.2f} TFLOP for {size}, at {share:.0%} of the matrix rate of "
        f"{rate / 1e9:.0f} GFLOP/s; target 85%: {verdict(share >= 0.85)}. Error {error:.1e}"
    )
    return times["ours"]


def _hits(
    client: Client, tier: CacheResult, photos: list[bytes], cold: float, report: Report
) -> None:
    named = {data: Image(sha256=sha256(data)) for data in photos}
    sides = {
        "from the file": partial(_prepare, client, tier),
        "from its hash": lambda data: _prepare(client, tier, named[data]),
    }
    for name, milliseconds in interleaved(sides, photos * 10).items():
        report.row(f"Hit in {tier}, {name}", milliseconds, "our cold encode", cold, None)


def _edited_screenshots(client: Client, options: Options, report: Report) -> None:
    seeds = range(options.seed, options.seed + options.samples)
    # A page must come before its edit, so each turn edits the page of the turn before.
    pages = {seed: screenshot(seed) for seed in range(seeds.start - 1, seeds.stop)}
    edits = {seed: screenshot(seed - 1, edit=1) for seed in seeds}
    ours, reports = partial(_prepare, client, CacheResult.MISS), []
    ours(pages[seeds.start - 1])
    sides = {
        "cold": lambda s: ours(pages[s]),
        "edit": lambda s: reports.extend(ours(edits[s]).images),
    }
    times = interleaved(sides, seeds)
    report.row(
        "Screenshot with one changed region", times["edit"], "our cold encode", times["cold"], 4
    )
    print(f"  {max(r.pieces_encoded for r in reports)} of {reports[0].pieces} pieces encoded")
