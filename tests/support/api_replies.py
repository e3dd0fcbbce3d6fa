"""Reads the streams of the Messages and Responses APIs, and scripts the stand-in's side of them."""

import json


def named_events(response):
    """A stream's events. Each is named for its type, because Anthropic's clients go by the name."""
    assert response.status_code == 200, response.text
    events = []
    for block in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def parsed(finish_reason=None, stop_reason=None, **said):
    """An output of a generate route that parses, as from vLLM 0.34 on."""
    ending = {"finish_reason": finish_reason, "stop_reason": stop_reason}
    return {"choices": [{"index": 0, "delta": said, "message": said, **ending}]}


def call(index, arguments=None, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return parsed(tool_calls=[{"index": index, "id": call_id, "function": function}])
