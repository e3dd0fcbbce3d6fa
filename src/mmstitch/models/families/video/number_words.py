"""Numbers in English words, as the num2words package spells them for SmolVLM2's reference."""

MAX_NUMBER = 999

_UNITS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten"),
    *("eleven", "twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen"),
    "nineteen",
)
_TENS = ("", "", "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")


def in_words(number: int) -> str:
    """A number from 0 to MAX_NUMBER: 121 is "one hundred and twenty-one"."""
    if number < 20:
        return _UNITS[number]
    if number < 100:
        tens, rest = divmod(number, 10)
        return f"{_TENS[tens]}-{_UNITS[rest]}" if rest else _TENS[tens]
    hundreds, rest = divmod(number, 100)
    words = f"{_UNITS[hundreds]} hundred"
    return f"{words} and {in_words(rest)}" if rest else words
