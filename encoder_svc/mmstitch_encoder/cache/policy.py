"""How an image's entry reaches the shared tier, for each kind of caller."""

from enum import Enum, auto


class WritePolicy(Enum):
    """What a get-or-encode call needs of the cache."""

    # The caller takes the rows. They are written in the background.
    RETURN_ROWS = auto()
    # vLLM's connector will read the shared tier, so the call waits for the write.
    WAIT_FOR_REDIS = auto()
    # The connector can fetch from this encoder too. While it has the entry, the call does not wait.
    OFFER_DIRECT = auto()
    # The call waits for the write, goes behind live traffic, and pushes no other entry out.
    WARM = auto()
    # As WARM, even if other entries are evicted for it.
    WARM_EVICTING = auto()

    @property
    def is_live(self) -> bool:
        """Whether a user's request is waiting for it."""
        return self not in (WritePolicy.WARM, WritePolicy.WARM_EVICTING)
