"""One run: connect, compare every request, time a sample, and print the report."""

import json
import ssl
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import chain, islice
from typing import NoReturn

from pydantic import SecretStr
from tqdm import tqdm

from mmstitch.errors import MmstitchError, SetupError
from mmstitch.runtime.tls import Tls, tls_from_flags
from mmstitch_cli.children import ERROR_PREFIX
from mmstitch_cli.compare import report
from mmstitch_cli.compare.cases import Case
from mmstitch_cli.compare.exactness import MAX_EXAMPLES, ExactnessCheck
from mmstitch_cli.compare.pair import ServerPair
from mmstitch_cli.compare.probes import probes
from mmstitch_cli.compare.request_file import BadLine, read_requests
from mmstitch_cli.compare.results import Results
from mmstitch_cli.compare.servers import Endpoint, Server, http_client
from mmstitch_cli.compare.settings import CompareSettings
from mmstitch_cli.compare.timing import FirstTokenTimer
from mmstitch_cli.compare.traffic import Traffic


@dataclass(frozen=True, kw_only=True)
class ComparePlan:
    """What to compare, and how closely."""

    file: str | None  # None for the probes
    limit: int | None
    max_tokens: int
    tolerance: float | None
    samples: int


def run(settings: CompareSettings, plan: ComparePlan, as_json: bool) -> int:
    """Returns the exit status. A failure before the first request is raised instead."""
    results = Results(None if plan.file is None else Traffic(), wants_times=plan.samples > 0)
    cases = probes() if plan.file is None else _from_file(plan.file, results)
    # A file that cannot be read fails here, before a server is called.
    cases = chain(list(islice(cases, 1)), cases)
    with ExitStack() as stack:
        gateway, vllm = (
            Server(endpoint, stack.enter_context(http_client(endpoint)))
            for endpoint in _endpoints(settings)
        )
        results.warnings += _check_roles(gateway, vllm)
        try:
            _compare(cases, ServerPair(gateway, vllm, plan.max_tokens), plan, results)
        except MmstitchError as error:
            results.stopped_by = str(error)
        except KeyboardInterrupt:
            results.stopped_by = "interrupted; the report covers the requests so far"

    print(json.dumps(report.as_json(results)) if as_json else report.as_text(results), flush=True)
    if results.shortfall:
        print(ERROR_PREFIX + results.shortfall, file=sys.stderr)
    return results.exit_status


def _compare(
    cases: Iterable[Case], servers: ServerPair, plan: ComparePlan, results: Results
) -> None:
    """Timing comes last, when both servers have warmed up on requests of these shapes."""
    exactness = ExactnessCheck(servers, plan.tolerance, results.tally)
    timer = FirstTokenTimer(servers, plan.samples, results.timings)
    with _progress("comparing") as progress:
        for index, case in enumerate(cases):
            if results.traffic:
                results.traffic.add(case)
            if plan.limit is not None and index >= plan.limit:
                continue
            if exactness.check(case):
                timer.offer(case)
            progress.update()
    with _progress("timing") as progress:
        timer.run(progress.update)


def _progress(stage: str) -> "tqdm[NoReturn]":
    """Shown only on a terminal."""
    return tqdm(desc=stage, unit=" requests", disable=None, leave=False)


def _from_file(name: str, results: Results) -> Iterator[Case]:
    """A bad line is named at once, and the others go on."""
    for item in read_requests(name):
        if not isinstance(item, BadLine):
            yield item
            continue
        results.bad_lines += 1
        if results.bad_lines <= MAX_EXAMPLES:
            results.bad_line_examples.append(item)
            tqdm.write(f"{name}, {item.name}: {item.problem}", file=sys.stderr)


def _endpoints(settings: CompareSettings) -> tuple[Endpoint, Endpoint]:
    """Each key goes to its own server alone."""
    files = (settings.gateway_tls_ca, settings.gateway_tls_cert, settings.gateway_tls_key)
    gateway = Endpoint(
        name="the gateway",
        url=settings.gateway_url,
        url_flag="--gateway-url",
        key=_revealed(settings.api_key),
        key_flag="--api-key",
        tls=_tls_context(tls_from_flags(*files) or Tls()),
    )
    vllm = Endpoint(
        name="vLLM",
        url=settings.vllm_url,
        url_flag="--vllm-url",
        key=_revealed(settings.vllm_api_key),
        key_flag="--vllm-api-key",
        tls=_tls_context(Tls()),
    )
    return gateway, vllm


def _revealed(key: SecretStr | None) -> str | None:
    return key.get_secret_value() if key else None


def _tls_context(tls: Tls) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=tls.ca)
        if tls.cert:
            context.load_cert_chain(tls.cert, tls.key, password="")
    except OSError as error:
        files = ", ".join(str(name) for name in (tls.ca, tls.cert, tls.key) if name)
        raise SetupError(f"cannot use {files} for TLS: {error.strerror}") from None
    return context


def _check_roles(gateway: Server, vllm: Server) -> list[str]:
    """A server always agrees with itself, so say when the two may be one. Returns warnings."""
    if gateway.owner == "vllm" and vllm.owner == "mmstitch":
        raise SetupError("--gateway-url is a vLLM server and --vllm-url a gateway: swap them")
    if gateway.owner == "vllm":
        return ["--gateway-url is a vLLM server, so this run says nothing of mmstitch."]
    if vllm.owner == "mmstitch":
        return ["--vllm-url is an mmstitch gateway, so this run says nothing of stock vLLM."]
    return []
