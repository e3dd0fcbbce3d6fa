import sys
import threading

import pytest

from mmstitch import Client, Sampling, Tls
from mmstitch.errors import SetupError, UnavailableError
from tests.support.pictures import picture, png
from tests.support.processes import free_ports, run

IMAGE = png(30, 70, seed=401)


def test_the_blocking_client_can_leave_a_stream_and_go_on(stack, reference):
    with Client(stack.gateway) as client:
        for _ in client.stream("What?", [IMAGE]):
            break
        answer = client.generate("What?", [IMAGE], Sampling(max_tokens=4))
        assert answer.token_ids == reference.greedy("What?", [IMAGE], 4)[0]
        assert client.prepare("What?", [IMAGE]).prompt == client.tokenize("What?", [IMAGE])
    with pytest.raises(UnavailableError, match="closed"):
        client.info()


def test_a_program_that_abandons_a_stream_exits_and_ignores_the_hubs_proxy(stack):
    code = f"import mmstitch; s = mmstitch.Client({stack.gateway!r}).stream('a'); print(next(s))"
    proxy = f"http://127.0.0.1:{free_ports()}"
    result = run("-c", code, program=sys.executable, https_proxy=proxy, no_proxy="")
    assert (result.returncode, result.stdout[:9]) == (0, "TextDelta")


@pytest.mark.parametrize(
    ("prompt", "images", "cause"),
    [
        ("a", "photo.png", "images is a list"),
        ("a", [picture(2, 2)], "a file's bytes"),
        ([{"role": "user"}], [], "Chat, RawText"),
    ],
)
def test_an_argument_of_the_wrong_type_is_explained(stack, prompt, images, cause):
    with Client(stack.gateway) as client, pytest.raises(TypeError, match=cause):
        client.tokenize(prompt, images)


@pytest.mark.parametrize("options", [{"api_key": "clé"}, {"tls": Tls("no-such-file.pem")}])
def test_a_client_that_cannot_be_made_leaves_no_thread(options):
    before = set(threading.enumerate())
    with pytest.raises(SetupError):
        Client("127.0.0.1:1", **options)
    assert set(threading.enumerate()) <= before
