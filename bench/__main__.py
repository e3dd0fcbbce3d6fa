"""`make bench`: running mmstitch services beside their peers, on the CPU and in float32."""

import argparse
import os
import platform
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path

import torch
import transformers

from bench.options import Options
from bench.report import Report
from tests.support import needs
from tests.support.processes import RedisServer

PARTS = (
    "first_token",
    "fleet_day",
    "redis_reads",
    "store_reads",
    "pixels",
    "gateway_cost",
    "scaling",
    "video",
)
SLOW_PARTS = ("encoding", "slow_tower")  # with a real tower; `make bench-cpu` runs them

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=PARTS, help=", ".join(PARTS + SLOW_PARTS))
parser.add_argument("--rounds", type=int, default=25, help="of each comparison")
parser.add_argument("--samples", type=int, default=5, help="in place of --rounds, for slow work")
parser.add_argument("--plot", type=Path, help="an SVG file to write")
slow = parser.add_argument_group("with a real tower")
slow.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
slow.add_argument("--vllm-url", help="a vLLM server, as docs/performance.md starts it")
slow.add_argument("--render-url", help="a render-only vLLM server; default: --vllm-url")
slow.add_argument("--redis-url", help="the Redis of that server's connector; default: a new one")
given = parser.parse_args()

transformers.logging.disable_progress_bar()
print(
    f"float32 on {os.cpu_count()} CPU cores ({platform.machine()}), "
    f"torch {torch.__version__}, transformers {transformers.__version__}\n"
)
with ExitStack() as held:
    redis_url = given.redis_url
    if not redis_url:
        redis_url = held.enter_context(
            RedisServer(needs.program("redis-server", "valkey-server"))
        ).url
    options = Options(
        model=given.model,
        rounds=given.rounds,
        samples=given.samples,
        redis_url=redis_url,
        vllm_url=given.vllm_url,
        render_url=given.render_url or given.vllm_url,
    )
    report = Report()
    for name in given.parts:
        import_module(f"bench.{name}").run(options, report)
if given.plot:
    report.plot(given.plot)
