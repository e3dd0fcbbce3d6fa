"""Lets the calls that are made at the same moment share one round trip."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextvars import Context
from typing import Generic, TypeVar

_Question = TypeVar("_Question")
_Answer = TypeVar("_Answer")


class Coalescer(Generic[_Question, _Answer]):
    """Gathers the questions of one turn of the event loop. No timer holds a batch open."""

    def __init__(
        self,
        ask_all: Callable[[Sequence[_Question]], Awaitable[Sequence[_Answer]]],
        max_questions: int = 64,
    ) -> None:
        """`ask_all` gives an answer for each question. If it raises, all of them get its error."""
        self._ask_all = ask_all
        self._max_questions = max_questions
        self._open: dict[Hashable, tuple[list[_Question], asyncio.Task[Sequence[_Answer]]]] = {}

    async def ask(self, group: Hashable, question: _Question) -> _Answer:
        """Only questions of one `group`, such as those for one server, go together."""
        if group not in self._open or len(self._open[group][0]) == self._max_questions:
            questions: list[_Question] = []
            task = asyncio.create_task(self._send(group, questions), context=Context())
            task.add_done_callback(_ignore_error)
            self._open[group] = (questions, task)
        questions, task = self._open[group]
        index = len(questions)
        questions.append(question)
        return (await asyncio.shield(task))[index]

    async def _send(self, group: Hashable, questions: list[_Question]) -> Sequence[_Answer]:
        self._open.pop(group, None)
        return await self._ask_all(questions)


def _ignore_error(task: "asyncio.Task[Sequence[_Answer]]") -> None:
    """Each caller gets the error, but all of them may have left."""
    if not task.cancelled():
        task.exception()
