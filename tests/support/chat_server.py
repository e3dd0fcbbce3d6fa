"""A stand-in for vLLM's chat route, on a real socket: transformers runs a tiny checkpoint.

tests/vllm/test_compare.py puts the same questions to the real server.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

import torch

from mmstitch import Chat, ImagePart, Message


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self._reply(None)

    def do_POST(self):
        self._reply(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def _reply(self, body):
        status, reply = self.server.answer(self.path, self.headers["Authorization"], body)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


def _error(status, message):
    if message.startswith("<html>"):
        return status, message
    return status, {"error": {"message": message, "param": None, "code": status}}


class _ChatServer(ThreadingHTTPServer):
    def __init__(self, reference, name, key, owner):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.reference, self.key = reference, key
        self.cards = [{"id": name, "owned_by": owner}]
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.chats, self.keys_shown = [], set()
        self.refuse = lambda body: None  # or a status and a message, or a proxy's page

    def answer(self, path, authorization, body):
        self.keys_shown.add(authorization)
        if self.key and authorization != f"Bearer {self.key}":
            return 401, {"error": "Unauthorized"}
        if path == "/v1/models":
            return 200, {"data": self.cards}
        if path == "/detokenize":
            return 200, {"prompt": self.reference.processor.tokenizer.decode(body["tokens"])}
        if path != "/v1/chat/completions":
            return 404, {"detail": "Not Found"}
        self.chats.append(body)
        if body["model"] not in [card["id"] for card in self.cards]:
            return _error(404, "The model does not exist.")
        if refusal := self.refuse(body):
            return _error(*refusal)
        return 200, self._complete(body)

    @torch.inference_mode()
    def _complete(self, body):
        images = []

        def part(given):
            if given["type"] == "text":
                return given["text"]
            with urlopen(given["image_url"]["url"]) as file:
                images.append(file.read())
            return ImagePart(len(images) - 1)

        def parts(content):
            return [content] if isinstance(content, str) else list(map(part, content))

        messages = [Message(m["role"], parts(m["content"])) for m in body["messages"]]
        inputs = self.reference.inputs(Chat(messages, tools=body.get("tools", ())), images)
        output = self.reference.model.generate(
            **inputs,
            do_sample=False,
            max_new_tokens=body["max_tokens"],
            output_logits=True,
            return_dict_in_generate=True,
        )
        prompt = inputs["input_ids"][0].tolist()
        ids = output.sequences[0, len(prompt) :].tolist()
        decode = self.reference.processor.tokenizer.decode

        def step(logits):
            logprobs, tokens = logits[0].log_softmax(0).topk(body.get("top_logprobs", 1))
            top = [
                {"token": decode([token]), "logprob": logprob}
                for token, logprob in zip(tokens.tolist(), logprobs.tolist(), strict=True)
            ]
            return top[0] | {"top_logprobs": top}

        choice = {
            "message": {"role": "assistant", "content": decode(ids, skip_special_tokens=True)},
            "logprobs": {"content": list(map(step, output.logits))},
            "token_ids": ids,
        }
        return {"choices": [choice], "prompt_token_ids": prompt}


@contextmanager
def chat_server(reference, name="served", key=None, owner="vllm"):
    """It lists the `chats` and the `keys_shown` that it gets, and asks `refuse` about each chat."""
    with _ChatServer(reference, name, key, owner) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
