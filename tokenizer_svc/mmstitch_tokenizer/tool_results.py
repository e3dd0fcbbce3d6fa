"""Puts tool results in the order of their calls, for a chat format that shows no call IDs.

It is done before the template runs, so that the images in those results move with them.
"""

from dataclasses import replace
from itertools import groupby

from mmstitch.types.prompt import Chat, Message


def in_call_order(chat: Chat) -> Chat:
    """A result that answers no call goes after the others."""
    messages: list[Message] = []
    places: dict[str | None, int] = {}  # of the latest calls, by their IDs
    for role, group in groupby(chat.messages, lambda message: message.role):
        run = list(group)
        if role == "assistant":
            places = {call.id: place for place, call in enumerate(run[-1].tool_calls)}
        elif role == "tool":
            run.sort(key=lambda result: places.get(result.tool_call_id, len(places)))
        messages += run
    return replace(chat, messages=messages)
