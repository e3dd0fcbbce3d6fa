"""vLLM's encoder-cache connector. vLLM makes one in its scheduler, and one in each worker."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.ec_transfer.ec_connector.base import (
    ECConnectorBase,
    ECConnectorMetadata,
    ECConnectorRole,
    ECConnectorWorkerMetadata,
)

from mmstitch.cache.direct import DirectSource
from mmstitch.cache.references import (
    DIRECT_PROTOCOL,
    DIRECT_SOURCES_KEY,
    ENCLOSED_ROWS_KEY,
    PROTOCOL,
    REFERENCES_KEY,
    Reference,
)
from mmstitch.settings import ConnectorSettings
from mmstitch_vllm.handover import RowReceiver, RowSender, RowsHandle
from mmstitch_vllm.host_cache import HostCache
from mmstitch_vllm.loads import LoadTracker, RequestItem
from mmstitch_vllm.reader import Reader, Source

logger = logging.getLogger(__name__)

# The longest that a request waits because it arrived while the engine slept.
_IDLE_SLEEP_SECONDS = 0.005


@dataclass
class MmstitchConnectorMetadata(ECConnectorMetadata):  # type: ignore[misc]
    """From the scheduler to the workers, for one step."""

    shared_path: str | None
    handles: dict[str, RowsHandle]  # by their identifier in vLLM's encoder cache


@dataclass
class MmstitchWorkerMetadata(ECConnectorWorkerMetadata):  # type: ignore[misc]
    """From the workers to the scheduler: the leases that they have finished with."""

    leases: list[int]

    def aggregate(self, other: "MmstitchWorkerMetadata") -> "MmstitchWorkerMetadata":
        return MmstitchWorkerMetadata(self.leases + other.leases)


class MmstitchConnector(ECConnectorBase):  # type: ignore[misc]
    """Gives vLLM the rows that a gateway's request refers to, in place of its own tower."""

    def __init__(self, vllm_config: Any, role: ECConnectorRole) -> None:
        super().__init__(vllm_config, role)
        if self.is_producer:
            raise ValueError('the mmstitch connector needs "ec_role": "ec_consumer"')
        self._reader: Reader | None = None
        if role is ECConnectorRole.WORKER:
            device = torch.device(vllm_config.device_config.device)
            self._receiver = RowReceiver(device, vllm_config.model_config.dtype)
            return
        settings = ConnectorSettings.load(
            **vllm_config.ec_transfer_config.ec_connector_extra_config
        )
        limit_bytes = settings.max_connector_bytes
        self._reader = Reader(settings.redis)
        self._sender = RowSender(limit_bytes, _local_workers(vllm_config.parallel_config))
        self._host_cache = HostCache(self._reader.read, self._sender.arena)
        self._loads = LoadTracker(self._host_cache, limit_bytes)
        self._empty_steps = 0  # in a row
        self._batches_in_flight = vllm_config.parallel_config.pipeline_parallel_size + 1
        self._items: dict[str, list[RequestItem]] = {}  # by request
        self._handles: dict[str, RowsHandle] = {}  # for the step that is being scheduled

    def shutdown(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            reader.close()

    # In the scheduler

    def ensure_cache_available(self, request: Any, num_computed_tokens: int) -> bool:
        """Whether the request's rows are in host memory. It starts to load those that are not.

        vLLM calls it at each step. What the prefix cache covers is never read from Redis.
        """
        name = request.request_id
        if name not in self._items:
            try:
                self._items[name] = _items_of(request)
            except (TypeError, ValueError) as error:
                logger.warning("failing the request %s: %s", name, error)
                self._loads.fail(name)
                return False
        items = self._items[name]
        ahead = [item for item in items if item.offset + item.length > num_computed_tokens]
        return self._loads.ensure(name, ahead)

    def has_cache_item(self, identifier: str) -> bool:
        return self._loads.has(identifier)

    def update_state_after_alloc(self, request: Any, index: int) -> None:
        """vLLM calls it only for an item that its encoder cache lacks."""
        identifier = request.mm_features[index].identifier
        # A second handle would replace the first, whose lease would then never come back.
        if self._loads.has(identifier) and identifier not in self._handles:
            self._handles[identifier] = self._sender.pack(self._loads.rows(identifier))

    def build_connector_meta(self, scheduler_output: Any) -> MmstitchConnectorMetadata:
        self._sleep_if_idle(scheduler_output)
        handles, self._handles = self._handles, {}
        return MmstitchConnectorMetadata(self._sender.shared_path, handles)

    def update_connector_output(self, connector_output: Any) -> None:
        if metadata := connector_output.ec_connector_worker_meta:
            self._sender.release_leases(metadata.leases)

    def take_unavailable_requests(self) -> set[str]:
        return self._loads.take_failed()

    def request_finished(self, request: Any) -> tuple[bool, dict[str, Any] | None]:
        self._items.pop(request.request_id, None)
        self._loads.release(request.request_id)
        is_handshake = _references(request) == {}
        handshake_reply = {REFERENCES_KEY: {"protocols": [PROTOCOL, DIRECT_PROTOCOL]}}
        return False, handshake_reply if is_handshake else None

    def _sleep_if_idle(self, scheduler_output: Any) -> None:
        """An engine whose requests all wait for rows would spin, and take the GIL from the reader.

        It sleeps only when no step has anything to run, so that no stream is held up.
        """
        is_empty = scheduler_output.total_num_scheduled_tokens == 0
        self._empty_steps = self._empty_steps + 1 if is_empty else 0
        if self._empty_steps > self._batches_in_flight:
            self._host_cache.wait_for_a_read(_IDLE_SLEEP_SECONDS)

    # In a worker

    def start_load_caches(self, encoder_cache: dict[str, torch.Tensor], **_: Any) -> None:
        metadata = self._get_connector_metadata()
        if metadata.shared_path:
            self._receiver.attach(metadata.shared_path)
        for identifier, handle in metadata.handles.items():
            encoder_cache[identifier] = self._receiver.unpack(handle)

    def build_connector_worker_meta(self) -> MmstitchWorkerMetadata | None:
        leases = self._receiver.take_finished_leases()
        return MmstitchWorkerMetadata(leases) if leases else None

    def save_caches(self, encoder_cache: dict[str, torch.Tensor], mm_hash: str, **_: Any) -> None:
        """Only the encoders write entries."""


def _local_workers(parallel: Any) -> int | None:
    """How many workers take each item, if they are all processes beside the scheduler."""
    is_local = parallel.distributed_executor_backend in ("uni", "mp")
    is_local &= parallel.nnodes_within_dp == 1
    # Of a pipeline's stages only the first takes items, so the others would return no lease.
    if is_local and parallel.pipeline_parallel_size == 1:
        return int(parallel.world_size)
    return None


def _references(request: Any) -> Mapping[str, Any] | None:
    """None for a request that brings its images or rows with it."""
    parameters = request.ec_transfer_params
    references = parameters.get(REFERENCES_KEY) if isinstance(parameters, dict) else None
    return references if isinstance(references, dict) else None


def _items_of(request: Any) -> list[RequestItem]:
    if (references := _references(request)) is None:
        return []
    parameters = request.ec_transfer_params
    sources: dict[str, Source] = dict(parameters.get(ENCLOSED_ROWS_KEY) or {})
    for key, direct in dict(parameters.get(DIRECT_SOURCES_KEY) or {}).items():
        sources[key] = DirectSource.model_validate(direct)
    items = []
    for feature in request.mm_features:
        reference = Reference.model_validate(references.get(feature.mm_hash))
        item = RequestItem(
            identifier=feature.identifier,
            offset=feature.mm_position.offset,
            length=feature.mm_position.length,
            reference=reference,
            source=sources.get(reference.key),
        )
        items.append(item)
    return items
