"""The memory table of docs/deploy.md, in bytes, from a service's settings."""

MIB, GIB = 2**20, 2**30
HEADER_WORKERS = 4


def _workers(count, limits, each=0):
    return count * (256 * MIB + 4 * limits.max_image_bytes + each)


def gateway(settings):
    held = 3 * settings.llm.max_embedding_bytes + 5 * settings.server.max_open_request_bytes
    return 512 * MIB + held + _workers(HEADER_WORKERS, settings.limits)


def tokenizer(settings, context_length):
    """Behind a gateway, which sends it no files."""
    prompts = 1000 * settings.prompt.prompt_bytes(context_length)
    return 512 * MIB + prompts + 3 * settings.server.max_open_request_bytes


def encoder(settings, threads):
    """Without the tower, and the embeddings on their way to gateways."""
    cache = settings.cache.memory_cache_bytes + settings.cache.max_pending_write_bytes
    held = 3 * settings.server.max_open_request_bytes + 1200 * settings.queue.max_queue_tokens
    workers = _workers(max(2, threads) + 1 + HEADER_WORKERS, settings.limits, each=128 * MIB)
    return 512 * MIB + cache + held + 6 * settings.pipeline.max_decoded_bytes + workers
