"""http(s) images, from servers of the test's own on loopback."""

import asyncio
import gzip
import socket
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from types import SimpleNamespace
from urllib.parse import unquote

import httpx
import openai
import pytest
import trustme

from mmstitch.errors import InvalidImageError, SetupError
from mmstitch.settings import DownloadSettings
from mmstitch_gateway.frontends.http import downloads, public_addresses
from mmstitch_gateway.frontends.http.allowed_hosts import AllowList
from mmstitch_gateway.frontends.http.downloads import Downloader
from tests.support.media_kinds import images
from tests.support.pictures import png, sha256
from tests.support.processes import PATIENCE_SECONDS, up
from tests.support.services import eventually

IMAGE = png(60, 30, seed=601)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append(self.headers)
        _, kind, *rest = self.path.split("/", 2)
        headers = {"Set-Cookie": "visitor=1"}
        if kind in ("to", "loop"):
            headers["Location"] = unquote(rest[0]) if rest else self.path
        if kind in ("gzip", "hollow"):
            headers["Content-Encoding"] = "gzip"
        if kind == "huge":
            headers["Content-Length"] = 10**10
        if kind == "stall":
            self.server.released.wait()
        self.send_response(302 if "Location" in headers else 404 if kind == "none" else 200)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(OSError):
            if kind in ("endless", "drip"):
                for _ in range(300):
                    self.wfile.write(b"x" * (1 if kind == "drip" else 50_000))
                    time.sleep(0.05)
            self.wfile.write(
                {
                    "gzip": gzip.compress(bytes(10**6) if rest else IMAGE),
                    "hollow": gzip.compress(b"") * 6000,
                    "big": IMAGE.ljust(90_000),
                }.get(kind, IMAGE)
            )


@contextmanager
def serving(authority=None, name="127.0.0.1"):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if authority:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert(name).configure_cert(context)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.seen, server.host = [], f"127.0.0.1:{server.server_port}"
        server.released = threading.Event()
        server.socket.listen(128)
        server.url = f"{'https' if authority else 'http'}://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    authority, trusted = trustme.CA(), tmp_path_factory.mktemp("tls") / "ca.pem"
    authority.cert_pem.write_to_path(trusted)
    with (
        serving() as plain,
        serving(authority) as tls,
        serving(trustme.CA()) as forged,
        serving() as other,
    ):
        yield SimpleNamespace(plain=plain, tls=tls, forged=forged, other=other, trusted=trusted)


@pytest.fixture(scope="module")
def client(tiny, servers):
    flags = [
        "--allowed-image-hosts",
        f"{servers.plain.host}, {servers.tls.host},{servers.forged.host}",
    ]
    flags += ["--image-download-timeout-seconds", PATIENCE_SECONDS, "--max-image-bytes", 100_000]
    with (
        up(tiny, *flags, "--max-request-bytes", 200_000, SSL_CERT_FILE=servers.trusted) as stack,
        openai.OpenAI(base_url=stack.base_url, api_key="secret", max_retries=0) as client,
    ):
        yield client


def hashes(client, *urls):
    content = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    reply = client.chat.completions.create(
        model="any", messages=[{"role": "user", "content": content}], max_tokens=1
    )
    return [image["sha256"] for image in reply.mmstitch["images"]]


def test_downloads_are_off_until_hosts_are_listed(stack, servers):
    with (
        openai.OpenAI(base_url=stack.base_url, api_key="unused") as closed,
        pytest.raises(openai.BadRequestError, match="--allowed-image-hosts"),
    ):
        hashes(closed, f"{servers.other.url}/a")
    assert servers.other.seen == []


def test_a_listed_host_is_read_through_redirects_once_and_with_no_credentials(client, servers):
    plain, tls = servers.plain, servers.tls
    plain.seen.clear()
    urls = [f"{plain.url}/a", f"{plain.url}/to//a", f"{plain.url}/to/{tls.url}/a", f"{plain.url}/a"]
    assert hashes(client, *urls) == [sha256(IMAGE)] * 4
    assert len(plain.seen) == 1 + 2 + 1
    assert not any("Cookie" in headers or "Authorization" in headers for headers in plain.seen)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("{other.url}/a", "it is at http://127.0.0.1:.* not allowed"),
        ("http://{plain.host}@{other.host}/a", "not allowed"),
        ("{plain.url}/to/{plain.url}/to/{other.url}/a", "it redirects to .* not allowed"),
        ("{plain.url}/to/file://{trusted}", "it redirects to file://, which is not allowed"),
        ("file://{trusted}", "must be a data URL"),
        ("{trusted}", "must be a data URL"),
        ("{plain.url}/loop", "redirects over 5 times"),
        ("{plain.url}/none/a?token=hush", "its server answered 404"),
        ("{plain.url}/huge", "--max-image-bytes"),
        ("{plain.url}/endless", "--max-image-bytes"),
        ("{plain.url}/gzip/bomb", "--max-image-bytes"),
        ("{plain.url}/hollow", "--max-image-bytes"),
        ("{forged.url}/a", "certificate is not trusted"),
        ("http://127.0.0.1:port/a", "not valid"),
    ],
)
def test_a_refusal_names_the_image_and_its_cause(client, servers, url, cause):
    with pytest.raises(openai.BadRequestError, match=f"image 2: .*{cause}") as caught:
        hashes(client, f"{servers.plain.url}/a", url.format(**vars(servers)))
    assert "hush" not in caught.value.message
    assert servers.other.seen == []


async def test_a_download_that_trickles_in_runs_out_of_time(services, tiny, servers):
    gateway = await services.gateway(
        tiny, allowed_image_hosts=servers.plain.host, image_download_timeout_seconds=1
    )
    content = [{"type": "image_url", "image_url": {"url": f"{servers.plain.url}/drip"}}]
    body = {"messages": [{"role": "user", "content": content}]}
    response = await gateway.http.post("/v1/chat/completions", json=body)
    assert response.status_code == 400
    assert "image 1: cannot download it: it took over 1 second" in response.text


def test_a_requests_downloads_together_are_capped(client, servers):
    with pytest.raises(openai.BadRequestError, match="--max-request-bytes"):
        hashes(client, *(f"{servers.plain.url}/big/{index}" for index in range(3)))


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://Images.Example./a", True),
        ("http://images.example:8080/a", True),
        ("https://a.b.cdn.example/a", True),
        ("https://only.example/a", True),
        ("http://[::1]/a", True),
        ("http://only.example/a", False),
        ("https://cdn.example/a", False),
        ("https://notcdn.example/a", False),
        ("https://images.example.other.example/a", False),
        ("https://other.example/images.example", False),
        ("ftp://images.example/a", False),
    ],
)
def test_the_list_matches_whole_names_and_ports(url, allowed):
    """Only names are compared here. Nothing is dialled."""
    entries = ["images.example", "*.cdn.example", "only.example:443", "[::1]"]
    assert AllowList(entries).allows(httpx.URL(url)) is allowed


@pytest.mark.parametrize("entry", ["**", "https://images.example", "images.example/a", "a:b"])
def test_an_entry_that_is_no_host_stops_the_start(entry):
    with pytest.raises(SetupError, match="--allowed-image-hosts"):
        AllowList([entry])


def test_an_image_that_is_stored_in_gzip_is_unpacked(client, servers):
    assert hashes(client, f"{servers.plain.url}/gzip") == [sha256(IMAGE)]


@pytest.mark.parametrize(
    ("addresses", "is_public"),
    [
        ("8.8.8.8 2606:4700::1 ::ffff:8.8.8.8 64:ff9b::808:808", True),
        ("0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.168.0.1", False),
        ("224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00::1 fec0::1 ff02::1", False),
        ("::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 2002:a00:1::", False),
    ],
)
def test_an_address_is_judged_however_it_is_spelled(addresses, is_public):
    """Nothing is dialled."""
    for address in addresses.split():
        assert public_addresses.is_public(ip_address(address)) is is_public, address


@pytest.fixture
async def download_any(monkeypatch, tmp_path):
    """Downloads under `*`, in a world where 127.0.0.1 is public and all else on loopback is not."""
    answers = {
        "public.test": [["127.0.0.1"]] * 99,
        "other.test": [["127.0.0.1"]] * 99,
        "private.test": [["127.0.0.2"]] * 99,
        "mixed.test": [["127.0.0.1", "127.0.0.2"]] * 99,
        "fickle.test": [["127.0.0.1"], ["127.0.0.2"]],
    }

    stalled = []

    def name_server(host, port, *_, **__):
        host = host.decode() if isinstance(host, bytes) else host
        if host == "stall.test":
            stalled.append(host)
            plain.released.wait()
        if host not in answers and not host.startswith("127."):
            raise socket.gaierror(socket.EAI_NONAME, "unknown")
        addresses = answers[host].pop(0) if host in answers else [host]
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (a, port or 0)) for a in addresses]

    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with serving() as plain, serving(authority, "public.test") as tls:
        monkeypatch.setattr(socket, "getaddrinfo", name_server)
        monkeypatch.setattr(public_addresses, "is_public", lambda a: str(a) == "127.0.0.1")
        monkeypatch.setattr(downloads, "_DOWNLOADS", 50)
        settings = DownloadSettings(allowed_image_hosts="*")
        downloader = Downloader(settings)

        def download(url, namespace="default"):
            url = url.format(port=plain.server_port, tls=tls.server_port)
            return downloader.fetch(url, images(download_seconds=600), namespace, lambda _: None)

        download.seen, download.stalled = plain.seen, stalled
        yield download
        await downloader.close()


async def test_any_public_host_is_read_at_the_address_that_was_checked(download_any):
    assert await download_any("http://fickle.test:{port}/a") == IMAGE
    assert download_any.seen[0]["Host"].startswith("fickle.test:")
    assert await download_any("https://public.test:{tls}/a") == IMAGE
    with pytest.raises(InvalidImageError, match="certificate is not trusted"):
        await download_any("https://other.test:{tls}/a")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("http://private.test:{port}/a", "it is at .* not allowed"),
        ("http://mixed.test:{port}/a", "not allowed"),
        ("http://127.0.0.2:{port}/a", "not allowed"),
        (
            "http://public.test:{port}/to/http://private.test:{port}/a",
            "redirects to .* not allowed",
        ),
        ("http://public.test:{port}/to/ftp://public.test/a", "not allowed"),
        ("http://unknown.test/a", "cannot be reached"),
    ],
)
async def test_a_host_that_is_not_public_is_refused_after_dns_and_redirects(
    download_any, url, cause
):
    with pytest.raises(InvalidImageError, match=cause):
        await download_any(url)


@pytest.mark.parametrize("url", ["http://stall.test/a", "http://public.test:{port}/stall"])
async def test_one_namespaces_slow_names_and_servers_hold_up_no_other(download_any, url):
    slow = [asyncio.create_task(download_any(url, "slow")) for _ in range(60)]
    await eventually(lambda: download_any.stalled or len(download_any.seen) >= 50)
    async with asyncio.timeout(PATIENCE_SECONDS):
        assert await download_any("http://other.test:{port}/a") == IMAGE
        assert await asyncio.get_running_loop().getaddrinfo("127.0.0.1", 1)  # as for the peers
        assert len(download_any.seen) <= 50 + 1
        for task in slow:
            task.cancel()
        await asyncio.wait(slow)  # a request ends, though its lookup cannot be stopped
