"""The pools of tokenizers and encoders, and whom they ask while their replicas' releases differ.

A peer refuses a call that needs a feature which it lacks, and the pool then tries the next. The
rules here are for the calls that an older peer would take, and then answer otherwise.
"""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from mmstitch.wire.features import STORE, TEXT_SETTINGS
from mmstitch_gateway.peers.base import GrpcPeer, OldReaderError
from mmstitch_gateway.peers.encoder import EncoderPeer
from mmstitch_gateway.peers.tokenizer import TokenizerPeer
from mmstitch_gateway.replicas.pool import ReplicaPool

_Peer = TypeVar("_Peer", bound=GrpcPeer)
_T = TypeVar("_T")

_IGNORES_SETTINGS = (
    "is of release 0.1, and cannot follow the other tokenizers' --tokenizer-mode, "
    "--fix-mistral-regex or --allowed-control-tokens; upgrade it"
)
_CANNOT_READ = "is of release 0.1, and cannot read the file; upgrade it"
_LACKS_STORE = (
    "cannot warm the other encoders' store; upgrade it if it is of release 0.1, "
    "and give it their --store-url"
)


class TokenizerPool(ReplicaPool[TokenizerPeer]):
    """The tokenizers. Release 0.1 renders a few chats otherwise, so it is the last resort."""

    async def ask_any(
        self,
        call: Callable[[TokenizerPeer], Awaitable[_T]],
        *,
        prefer: Callable[[TokenizerPeer], bool] | None = None,
    ) -> _T:
        """Release 0.1 gets no call at all while another has settings that change the IDs."""
        if any(TEXT_SETTINGS in peer.last_features for peer in self.members.current.values()):
            call = _only_if(_is_newer, call, _IGNORES_SETTINGS)
        return await super().ask_any(call, prefer=prefer or _is_newer)


class EncoderPool(ReplicaPool[EncoderPeer]):
    """The encoders. Those of release 0.1 keep their share of the live traffic."""

    async def ask_with_file(self, sha256: str, call: Callable[[EncoderPeer], Awaitable[_T]]) -> _T:
        """`ask_owner`, for a live call. A file that release 0.1 refuses goes to a newer encoder."""
        try:
            return await self.ask_owner(sha256, call)
        except OldReaderError:
            if not any(map(_is_newer, self.healthy)):
                raise
        call = _only_if(_is_newer, call, _CANNOT_READ)
        return await self.ask_owner(sha256, call, prefer=_is_newer)

    async def ask_by_hash(self, sha256: str, call: Callable[[EncoderPeer], Awaitable[_T]]) -> _T:
        """`ask_owner`, for a call with no file. An encoder without the store might find nothing."""
        return await self.ask_owner(sha256, call, prefer=_has_store)

    async def ask_to_warm(self, sha256: str, call: Callable[[EncoderPeer], Awaitable[_T]]) -> _T:
        """`ask_owner` without spilling. Release 0.1 misreads some files, so it is the last resort.

        If any encoder has a store, one that has none must not report an image as warmed.
        """
        if not any(map(_has_store, self.members.current.values())):
            return await self.ask_owner(sha256, call, spill=False, prefer=_is_newer)
        call = _only_if(_has_store, call, _LACKS_STORE)
        return await self.ask_owner(sha256, call, spill=False, prefer=_has_store)

    def owner_for_warming(self, sha256: str) -> EncoderPeer | None:
        """The encoder that `ask_to_warm` would try first, if it is fit for that."""
        has_store = any(map(_has_store, self.members.current.values()))
        is_fit = _has_store if has_store else _is_newer
        owner = self.owner_of(sha256, prefer=is_fit)
        return owner if owner and is_fit(owner) else None


def _only_if(
    is_fit: Callable[[_Peer], bool], call: Callable[[_Peer], Awaitable[_T]], why_not: str
) -> Callable[[_Peer], Awaitable[_T]]:
    """The call, which a peer that is not fit for it refuses, so that the pool tries the next."""

    async def checked_call(peer: _Peer) -> _T:
        if not is_fit(peer):
            peer.refuse(f"{peer.name} {why_not}")
        return await call(peer)

    return checked_call


def _is_newer(peer: GrpcPeer) -> bool:
    """Whether it is known to be newer than release 0.1, which declares no feature."""
    return bool(peer.features)


def _has_store(peer: GrpcPeer) -> bool:
    return STORE in peer.last_features
