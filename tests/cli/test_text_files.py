"""Lines are the same wherever the chunks of a file end."""

import io
import random

from mmstitch_cli.text_files import split_lines


def test_lines_are_those_of_pythons_own_reader():
    choose = random.Random(0)
    for _ in range(2000):
        text = "".join(choose.choices("ab\r\n\u2028\x85", k=choose.randrange(12)))
        size = choose.randint(1, 4)
        chunks = [text[start : start + size] for start in range(0, len(text), size)]
        assert list(split_lines(chunks)) == io.StringIO(text, newline="").readlines()


def test_of_a_line_that_is_too_long_only_the_start_is_held():
    first, long, last = split_lines(["one\nxx", *["x" * 10] * 1000, "\rtwo"], max_characters=25)
    assert (first, last) == ("one\n", "two")
    assert 25 < len(long) <= 35
