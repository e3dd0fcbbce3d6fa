"""Amounts, for people."""

import re

from mmstitch.types.layout import Size


def parse_size(text: str) -> Size | None:
    found = re.fullmatch(r"(\d{1,18})[xX\N{MULTIPLICATION SIGN}](\d{1,18})", text)
    return Size(int(found[1]), int(found[2])) if found else None


def readable_bytes(amount: int) -> str:
    power = min(4, max(0, amount.bit_length() - 1) // 10)
    return f"{amount / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{amount} B"
