"""A program written for release 0.1, which calls every method of its client and prints JSON.

Its argument is a gateway's address. It reads wide.png, tall.png and cut.png.
"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

import mmstitch
from mmstitch import Client, Image, MmstitchError, Sampling


def error_of(call, *arguments):
    try:
        call(*arguments)
    except MmstitchError as error:
        return type(error).__name__


def main():
    wide, tall, cut = (Path(f"{name}.png").read_bytes() for name in ("wide", "tall", "cut"))
    greedy = Sampling(max_tokens=8, temperature=0)
    with Client(sys.argv[1]) as client:
        prepared = client.prepare("What?", [wide])
        *deltas, summary = client.stream("What?", [wide], greedy)
        results = {
            "package": mmstitch.__file__,
            "family": client.info().model.family,
            "token_ids": client.tokenize("What?", [wide, tall]).token_ids,
            "rows": prepared.embeddings[0].numpy().tolist(),
            "caches": [prepared.images[0].cache, summary.images[0].cache],
            "streamed": "".join(delta.text for delta in deltas),
            "generated": client.generate("What?", [wide], greedy).token_ids,
            "warmed": client.warm(tall).cache,
            "in_redis": client.lookup([tall])[0].in_redis,
            "encoder": asdict(client.cache_stats()[0].encoder),
            "removed": client.evict([tall]).removed,
            "damaged": error_of(client.prepare, "What?", [cut]),
            "unknown": error_of(client.prepare, "What?", [Image(sha256="0" * 64)]),
        }
    print(json.dumps(results))


if __name__ == "__main__":
    main()
