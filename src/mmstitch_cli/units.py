"""Amounts, for people."""


def readable_bytes(amount: int) -> str:
    power = min(4, max(0, amount.bit_length() - 1) // 10)
    return f"{amount / 1024**power:.1f} {'KMGT'[power - 1]}iB" if power else f"{amount} B"
