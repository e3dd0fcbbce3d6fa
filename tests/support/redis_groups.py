"""Redis in each topology, on loopback, with a password and TLS."""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from urllib.parse import quote

import redis
import trustme

from tests.support.processes import Process, RedisServer, free_ports, wait_until

PASSWORD = "p@ss/w:rd#1"
_LOGIN = f":{quote(PASSWORD, safe='')}@"


class Certificates:
    def __init__(self, folder):
        authority = trustme.CA()
        self.authority, self.pair = folder / "ca.pem", folder / "pair.pem"
        authority.cert_pem.write_to_path(self.authority)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(self.pair)
        self.query = (
            f"ssl_ca_certs={self.authority}&ssl_certfile={self.pair}&ssl_keyfile={self.pair}"
        )

    def flags(self, port):
        """Clients must show a certificate too."""
        files = ("--tls-cert-file", self.pair, "--tls-key-file", self.pair)
        return ("--tls-port", port, "--tls-ca-cert-file", self.authority, *files)


@contextmanager
def standalone(program, folder):
    with RedisServer(program) as server:
        yield SimpleNamespace(url=server.url, servers=[server])


@contextmanager
def with_tls(program, folder):
    tls, port = Certificates(folder), free_ports()
    with RedisServer(program, *tls.flags(port), password=PASSWORD) as server:
        yield SimpleNamespace(
            url=f"rediss://{_LOGIN}127.0.0.1:{port}/2?{tls.query}", servers=[server]
        )


@contextmanager
def cluster(program, folder):
    """Three primaries. Each also has a plain port, for the test's own use."""
    tls, nodes = Certificates(folder), [free_ports(3) for _ in range(3)]
    with ExitStack() as held:
        servers = []
        for index, port in enumerate(nodes):
            flags = ("--cluster-enabled", "yes", "--cluster-port", port + 2, "--tls-cluster", "yes")
            flags += ("--cluster-require-full-coverage", "no", *tls.flags(port + 1))
            servers.append(
                held.enter_context(RedisServer(program, *flags, port=port, password=PASSWORD))
            )
            command = servers[-1].client.execute_command
            command("CLUSTER", "ADDSLOTSRANGE", 16384 * index // 3, 16384 * (index + 1) // 3 - 1)
            command("CLUSTER", "MEET", "127.0.0.1", nodes[0] + 1, nodes[0] + 2)
        for server in servers:
            wait_until(
                lambda s=server: _is_whole(s.client.execute_command("CLUSTER INFO")), "a cluster"
            )
        seeds = ",".join(f"127.0.0.1:{port + 1}" for port in nodes[:2])
        yield SimpleNamespace(url=f"rediss+cluster://{_LOGIN}{seeds}?{tls.query}", servers=servers)


def _is_whole(info):
    return (info["cluster_state"], int(info["cluster_slots_ok"])) == ("ok", 16384)


@contextmanager
def sentinel(program, folder):
    """A primary, its replica and a sentinel. The URL first names a sentinel that is not there."""
    with ExitStack() as held:
        first = held.enter_context(
            RedisServer(program, "--repl-diskless-sync-delay", 0, password=PASSWORD)
        )
        second = held.enter_context(
            RedisServer(program, "--replicaof", "127.0.0.1", first.port, password=PASSWORD)
        )
        wait_until(lambda: second.client.info()["master_link_status"] == "up", "the replica")
        port, config = free_ports(), folder / "sentinel.conf"
        config.write_text(
            f"port {port}\nbind 127.0.0.1\nrequirepass other\n"
            f"sentinel monitor images 127.0.0.1 {first.port} 1\n"
            f'sentinel auth-pass images "{PASSWORD}"\n'
            "sentinel down-after-milliseconds images 1500\nsentinel failover-timeout images 3000\n"
        )
        held.enter_context(Process(config, "--sentinel", program=program)).wait_for("+slave")
        watcher = held.enter_context(redis.Redis("127.0.0.1", port, password="other", protocol=2))
        wait_until(
            lambda: watcher.sentinel_slaves("images")[0].get("master-link-status") == "ok",
            "its state",
        )

        def fail_over():
            first.client.publish("sync", "")  # WAIT covers only this connection's own writes
            first.client.wait(1, 10_000)
            first.process.popen.kill()
            group.servers = [second]
            wait_until(
                lambda: watcher.sentinel_master("images")["port"] == second.port, "a failover"
            )

        url = f"redis+sentinel://{_LOGIN}127.0.0.1:{free_ports()},127.0.0.1:{port}/images"
        group = SimpleNamespace(
            url=f"{url}?sentinel_password=other", servers=[first], fail_over=fail_over
        )
        yield group
