"""Reads an entry from Redis or from the store, and rejects one that is damaged."""

import logging
from collections.abc import Callable
from contextlib import suppress

from mmstitch.cache.entry import CorruptEntryError, Entry, EntryHeader
from mmstitch.cache.keys import Key
from mmstitch.cache.tier import Tier, TierError
from mmstitch.memory.arena import Allocate
from mmstitch_encoder.metrics import CORRUPT_ENTRIES

logger = logging.getLogger(__name__)

# Whether an entry has the dtype and shape that this model gives its image, video or tile.
Fits = Callable[[EntryHeader], bool]


async def read_checked(
    tier: Tier, key: Key, fits: Fits, allocate: Allocate, on_corrupt: Callable[[Key], None]
) -> Entry | None:
    """A failure of the tier is a miss. So is a damaged entry, which is also removed."""
    try:
        entry = await tier.get(key, allocate)
        if entry and not fits(entry.header):
            raise CorruptEntryError("it has the wrong dtype or shape")
    except TierError:
        return None
    except CorruptEntryError as error:
        on_corrupt(key)
        CORRUPT_ENTRIES.inc()
        logger.warning("ignoring the entry %s: %s", key, error)
        # Or its header would go on telling lookups and warming that the image is cached.
        with suppress(TierError):
            await tier.remove(key)
        return None
    return entry
