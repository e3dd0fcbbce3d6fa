"""Services as real processes, as a cluster would run them."""

from contextlib import ExitStack, suppress

import httpx

from mmstitch import Client
from tests.support.processes import MMSTITCH, Process, free_ports, wait_until


class Processes(ExitStack):
    """They start at once, side by side. `ready` waits for one."""

    def __init__(self, program=MMSTITCH, **variables):
        super().__init__()
        self.latest = {}  # by port
        self.program = program  # for the services that start from now on
        self._variables = variables
        self._http = self.enter_context(httpx.Client(trust_env=False))

    def serve(self, service, model, *flags, port=None):
        port = port or free_ports(3)
        ports = ("--port", port, "--monitor-port", port + 2)
        arguments = ("serve", service, "--model", model, *ports, *flags)
        process = Process(*arguments, program=self.program, **self._variables)
        self.latest[port] = self.enter_context(process)

        def is_ready():
            assert process.popen.poll() is None, f"it ended early:\n{process.output}"
            with suppress(httpx.TransportError):
                return self._http.get(f"http://127.0.0.1:{port + 2}/readyz").is_success

        process.port, process.address = port, f"127.0.0.1:{port + (service == 'gateway')}"
        process.command = (service, model, *flags)
        process.ready = lambda: wait_until(is_ready, f"the {service}") and process
        process.metrics = lambda: self._http.get(f"http://127.0.0.1:{port + 2}/metrics").text
        return process

    def again(self, process):
        return self.serve(*process.command, port=process.port)

    def encoder(self, model, redis, *flags):
        return self.serve("encoder", model, "--redis-url", redis.url, "--dtype", "float32", *flags)

    def gateway(self, model, tokenizers, encoders, *flags):
        tokenizers, encoders = (",".join(p.address for p in g) for g in (tokenizers, encoders))
        peers = ("--tokenizer", tokenizers, "--encoder", encoders)
        process = self.serve("gateway", model, "--backend", "none", *peers, *flags)
        process.client = self.enter_context(Client(process.address))
        return process
