"""Counts the outcomes, and shows the rate and the time left on standard error."""

import sys
import threading
from collections import Counter
from collections.abc import Callable

from tqdm import tqdm

from mmstitch_cli.warm.items import Outcome, ReportLine, Status

_LOG_PERIOD_SECONDS = 10  # where it cannot redraw a line


class Progress:
    """A run's counts by status, and its progress bar."""

    def __init__(self, count: Callable[[], int | None]) -> None:
        """`count` gives the number of items, if it can. It runs on a thread of its own."""
        self.statuses = Counter[Status]()
        self.needed_bytes = 0
        self._first_skipped: ReportLine | None = None
        period = 0.2 if sys.stderr.isatty() else _LOG_PERIOD_SECONDS
        self._bar = tqdm(unit=" files", mininterval=period, miniters=1, smoothing=0.05)

        def set_total() -> None:
            self._bar.total = count()

        threading.Thread(target=set_total, name="count", daemon=True).start()

    def add(self, outcome: Outcome) -> None:
        line = outcome.line
        self.statuses[line.status] += 1
        self.needed_bytes += outcome.needed_bytes
        if line.status is Status.SKIPPED:
            self._first_skipped = self._first_skipped or line
        if line.status is Status.FAILED:
            self._bar.write(_printable(f"failed: {line.source}: {line.cause}"), sys.stderr)
        tally = ", ".join(f"{count} {status}" for status, count in self.statuses.items())
        self._bar.set_postfix_str(tally, refresh=False)
        self._bar.update()

    def close(self) -> None:
        self._bar.close()

    def explain_if_empty(self) -> None:
        """Say why a run has found nothing to warm. Failures have said so themselves."""
        skipped = self.statuses[Status.SKIPPED]
        if self.statuses.total() > skipped:
            return
        cause = "the sources have no files, or none in this shard"
        if first := self._first_skipped:
            cause = f"all {skipped} file(s) were skipped, such as {first.source}: {first.cause}"
        print(_printable(f"no image was found: {cause}"), file=sys.stderr)


def _printable(text: str) -> str:
    """Escape line breaks and terminal codes, which other people's file names may hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
