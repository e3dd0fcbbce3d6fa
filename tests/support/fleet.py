"""Services as real processes, as a cluster would run them."""

from contextlib import ExitStack

from mmstitch import Client
from tests.support.processes import Process, free_ports


class Processes(ExitStack):
    """They start at once, side by side. `ready` waits for one."""

    def serve(self, service, model, *flags):
        port = free_ports(2)
        process = self.enter_context(
            Process("serve", service, "--model", model, "--port", port, *flags)
        )
        process.port, process.address = port, f"127.0.0.1:{port + (service == 'gateway')}"
        process.ready = lambda: process.wait_for(
            "INFO ready" if service == "gateway" else "listens"
        )
        return process

    def encoder(self, model, redis, *flags):
        return self.serve("encoder", model, "--redis-url", redis.url, "--dtype", "float32", *flags)

    def gateway(self, model, tokenizer, encoders, *flags):
        peers = (
            "--tokenizer",
            tokenizer.address,
            "--encoder",
            ",".join(e.address for e in encoders),
        )
        process = self.serve("gateway", model, "--backend", "none", *peers, *flags)
        process.client = self.enter_context(Client(process.address))
        return process
