"""Calls one of the two servers over OpenAI's API."""

import json
import ssl
import time
from dataclasses import dataclass
from typing import Any

import httpx

from mmstitch.errors import SetupError, UnauthenticatedError, UnavailableError
from mmstitch_cli.compare.answers import Answer, parse_answer
from mmstitch_cli.compare.cases import JsonObject

_CHAT = "/v1/chat/completions"
_MODELS = "/v1/models"
_LIST_SECONDS = 30
_ANSWER_TIMEOUT = httpx.Timeout(1800, connect=10)  # a tower on a busy CPU takes minutes
_BUSY = (429, 503, 504)
_RETRY_SECONDS = (0.5, 1, 2, 4)
_MAX_MESSAGE_CHARACTERS = 300


class RefusedError(Exception):
    """A server has answered one request with an error. Others may still succeed."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(f"{status}: {message}")
        self.status = status
        self.field = field  # of the request, if the server named one


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where a server is, and the words for it in a message."""

    name: str
    url: str
    url_flag: str
    key: str | None
    key_flag: str
    tls: ssl.SSLContext


class Server:
    """A gateway or a vLLM server. Creating it asks for its models.

    What ends the run, such as a wrong key or a lost connection, is an MmstitchError.
    """

    def __init__(self, endpoint: Endpoint, http: httpx.Client) -> None:
        self._endpoint = endpoint
        self._http = http
        self._label = f"{endpoint.name} at {endpoint.url}"
        cards = self._list_models()
        self.adapters = {card["id"] for card in cards if card.get("parent")}
        base = next((card for card in cards if not card.get("parent")), cards[0])
        self.model: str = base["id"]
        self.owner: str | None = base.get("owned_by")  # "vllm" or "mmstitch"

    def chat(self, body: JsonObject) -> tuple[Answer, float]:
        """The answer, and its seconds from the request's first byte. Raises RefusedError."""
        reply, seconds = self._post(_CHAT, body)
        try:
            return parse_answer(reply), seconds
        except (LookupError, TypeError, AttributeError, ValueError):
            raise SetupError(
                f"{self._label} gave no chat completion: {_one_line(json.dumps(reply))}"
            ) from None

    def tokenize(self, body: JsonObject) -> list[int]:
        """A chat's prompt, for a server whose answers do not carry it."""
        reply, _ = self._post("/tokenize", body)
        if not isinstance(reply, dict) or not isinstance(reply.get("tokens"), list):
            raise SetupError(f"{self._label} does not tell a prompt's token IDs")
        return list(reply["tokens"])

    def detokenize(self, ids: list[int]) -> str | None:
        """None if the server cannot, as behind a proxy that passes only /v1."""
        try:
            reply, _ = self._post("/detokenize", {"model": self.model, "tokens": ids})
        except (RefusedError, UnauthenticatedError):
            return None
        text = reply.get("prompt") if isinstance(reply, dict) else None
        return text if isinstance(text, str) else None

    def _list_models(self) -> list[JsonObject]:
        response = self._send("GET", _MODELS, None, _LIST_SECONDS)
        listing = _json(response)
        cards = listing.get("data") if isinstance(listing, dict) else None
        if cards and all(isinstance(card, dict) and "id" in card for card in cards):
            return list(cards)
        raise SetupError(
            f"{self._label} lists no models ({_refusal(response)}); check {self._endpoint.url_flag}"
        )

    def _post(self, path: str, body: JsonObject) -> tuple[Any, float]:
        content = json.dumps(body).encode()
        pauses = list(_RETRY_SECONDS)
        while True:
            started = time.perf_counter()
            response = self._send("POST", path, content, _ANSWER_TIMEOUT)
            seconds = time.perf_counter() - started
            if response.is_success:
                return _json(response), seconds
            if _has_no_language_model(response):
                raise SetupError(
                    f"{self._label} runs no language model, so it has no answers to compare: "
                    "start it with --backend vllm"
                )
            if not _is_unavailable(response):
                raise _refusal(response)
            if not pauses:
                raise UnavailableError(f"{self._label} keeps answering {_refusal(response)}")
            time.sleep(pauses.pop(0))

    def _send(
        self, method: str, path: str, content: bytes | None, timeout: httpx.Timeout | float
    ) -> httpx.Response:
        endpoint = self._endpoint
        headers = {"Content-Type": "application/json"}
        if endpoint.key:
            headers["Authorization"] = f"Bearer {endpoint.key}"
        try:
            response = self._http.request(
                method, endpoint.url + path, content=content, headers=headers, timeout=timeout
            )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cause = str(error) or type(error).__name__
            if isinstance(error, httpx.RemoteProtocolError) and path == _MODELS:
                cause += " (a port for gRPC or TLS answers so)"
            raise UnavailableError(
                f"cannot reach {self._label} over HTTP: {cause}; check {endpoint.url_flag}"
            ) from None
        if response.status_code == httpx.codes.UNAUTHORIZED:
            problem = "does not take the key in" if endpoint.key else "needs a key: give"
            raise UnauthenticatedError(f"{self._label} {problem} {endpoint.key_flag}")
        return response


def http_client(endpoint: Endpoint) -> httpx.Client:
    """It uses no proxy, whose time would be counted."""
    # Servers close a connection that has idled for 5 seconds, as one does while the other works.
    limits = httpx.Limits(keepalive_expiry=2)
    return httpx.Client(verify=endpoint.tls, trust_env=False, limits=limits)


def _has_no_language_model(response: httpx.Response) -> bool:
    return response.status_code == httpx.codes.NOT_IMPLEMENTED and "--backend none" in response.text


def _is_unavailable(response: httpx.Response) -> bool:
    """Whether the error is about the server, and would have met any request."""
    if response.status_code == httpx.codes.INTERNAL_SERVER_ERROR:
        return "EngineCore" in response.text  # vLLM answers for a while after its engine has died
    if response.status_code == httpx.codes.BAD_GATEWAY:
        # A gateway's 502 is an OpenAI error about one request. A proxy's says the server is down.
        body = _json(response)
        return not (isinstance(body, dict) and isinstance(body.get("error"), dict))
    return response.status_code in _BUSY


def _json(response: httpx.Response) -> Any:
    try:
        return response.json()
    except ValueError:
        return response.text


def _refusal(response: httpx.Response) -> RefusedError:
    body = _json(response)
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    message = error.get("message") or error.get("detail") or response.reason_phrase
    return RefusedError(response.status_code, _one_line(str(message)), error.get("param"))


def _one_line(text: str) -> str:
    """A server's message may quote the request, with its control characters and its base64."""
    line = " ".join(text[: 10 * _MAX_MESSAGE_CHARACTERS].split())
    line = "".join(char if char.isprintable() else "?" for char in line)
    if len(line) > _MAX_MESSAGE_CHARACTERS:
        return line[:_MAX_MESSAGE_CHARACTERS] + "..."
    return line
