"""What a picture's samples stand for, in the code points of ITU-T H.273 (cICP, nclx)."""

from typing import NamedTuple

BT709, BT2020, DCI_P3, DISPLAY_P3 = 1, 9, 11, 12  # primaries
LINEAR, SRGB, PQ, HLG = 8, 13, 16, 18  # transfer functions


class ColourCodes(NamedTuple):
    """A picture's primaries and transfer function."""

    primaries: int
    transfer: int
    is_full_range: bool = True  # else black is 16 and white 235, in 8 bits

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (PQ, HLG)
