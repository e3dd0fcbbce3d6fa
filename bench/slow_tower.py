"""The time to a first token with a real tower on a CPU, beside stock vLLM's."""

from collections.abc import Callable
from typing import Any

from bench.inputs import CHAT, QUESTION, chat_body, post, screenshot
from bench.measure import interleaved
from bench.options import Options
from bench.report import Report
from mmstitch import Client
from mmstitch_cli.bench.photos import photo
from tests.support.vllm import user

# Five tiles a screenshot, so that ten fit in SmolVLM's context.
CHAT_EDGE = 1024


def run(options: Options, report: Report) -> None:
    if not options.vllm_url:
        print("First token: not measured, because no --vllm-url was given")
        return
    _one_image(options, report)
    _tenth_turn(options, report)


def history(images: list[bytes]) -> list[dict[str, Any]]:
    """A chat with a new image in each of the user's turns."""
    answer = {"role": "assistant", "content": "A page of text."}
    return [turn for image in images for turn in (user(image, QUESTION), answer)][:-1]


def _asking(url: str, bodies: list[bytes], source: str | None = None) -> Callable[[int], int]:
    def ask(index: int) -> int:
        reply = post(url + CHAT, bodies[index])
        if source and (found := reply["mmstitch"]["images"][-1]["cache"]) != source:
            raise SystemExit(f"meant to measure a {source}, but got a {found}")
        return reply["usage"]["prompt_tokens"]

    return ask


def _compare(sides: dict[str, Callable[[int], int]], samples: int) -> dict[str, float]:
    """The first input of each side warms it up."""
    if len({side(0) for side in sides.values()}) > 1:
        raise SystemExit("the prompts differ in length: vLLM has another model or image size")
    return interleaved(sides, range(1, samples + 1))


def _one_image(options: Options, report: Report) -> None:
    count = options.samples + 1
    new, seen = ([photo(options.seed + start + i) for i in range(count)] for start in (200, 300))
    flags = ("--backend", "vllm", "--backend-url", options.vllm_url)
    with options.up(*flags) as stack, Client(stack.gateway) as client:
        for image in seen:  # into Redis alone, as another replica would leave it
            client.warm(image)
        url = stack.base_url.removesuffix("/v1")
        new, seen = ([chat_body([user(p, QUESTION)]) for p in group] for group in (new, seen))
        sides = {"stock": _asking(options.vllm_url, new), "new": _asking(url, new, "miss")}
        times = _compare(sides | {"seen": _asking(url, seen, "redis")}, options.samples)
        print(
            "The gateway reaches vLLM",
            "by connector" if "by connector" in stack.output else "inline",
        )
    report.row(
        "First token, seen by another replica", times["seen"], "stock vLLM", times["stock"], 15
    )
    report.row("First token, new image", times["new"], "stock vLLM", times["stock"], 1)


def _tenth_turn(options: Options, report: Report) -> None:
    """The first nine turns are the same each time, so both sides' caches are warm."""
    pages = [screenshot(options.seed + 400 + index) for index in range(10 + options.samples)]
    chats = [history([*pages[:9], last]) for last in pages[9:]]
    size = {"mm_processor_kwargs": {"size": {"longest_edge": CHAT_EDGE}}}
    flags = ("--backend", "vllm", "--backend-url", options.vllm_url)
    with options.up(*flags, "--image-options", f"longest_edge={CHAT_EDGE}") as stack:
        sides = {
            "stock": _asking(options.vllm_url, [chat_body(chat, **size) for chat in chats]),
            "ours": _asking(
                stack.base_url.removesuffix("/v1"), list(map(chat_body, chats)), "miss"
            ),
        }
        times = _compare(sides, options.samples)
    report.row("First token, turn 10", times["ours"], "stock vLLM, warm", times["stock"], 1)
