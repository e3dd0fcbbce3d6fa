"""An image URL is downloaded again only if its file has changed, or if its embedding is gone."""

from email.utils import formatdate

import pytest

from mmstitch.errors import InvalidImageError
from mmstitch.settings import DownloadSettings
from mmstitch_gateway.core.fleet_cache import FleetCache
from mmstitch_gateway.frontends.http import link_cache, public_addresses
from mmstitch_gateway.frontends.http.downloads import Downloader
from tests.support.media_kinds import images
from tests.support.origin import serving_origin
from tests.support.pictures import png, sha256

CAT, DOG = png(20, 9), png(9, 20)
ETAG = {"ETag": '"1"'}
NOW = 2e9  # on the server's clock, and on ours


def date(seconds_ago):
    return formatdate(NOW - seconds_ago, usegmt=True)


@pytest.fixture
def origin():
    with serving_origin(CAT, ETAG) as server:
        yield server


@pytest.fixture
def clock(monkeypatch):
    """The cache's two clocks, which stand still until a test adds to `seconds`."""

    class Clock:
        seconds = 0

        def time(self):
            return NOW + self.seconds

        monotonic = time

    monkeypatch.setattr(link_cache, "time", clock := Clock())
    return clock


@pytest.fixture
async def fetch(origin, clock, monkeypatch):
    """The hash of what a URL has. Any host is allowed, in a world where loopback is public."""
    monkeypatch.setattr(public_addresses, "is_public", lambda address: address.is_loopback)
    downloader = Downloader(DownloadSettings(allowed_image_hosts="*"))

    async def fetch(url=origin.url, namespace="default"):
        fetched = await downloader.fetch(url, images(), namespace, lambda _: None)
        return sha256(fetched) if isinstance(fetched, bytes) else fetched.sha256

    yield fetch
    await downloader.close()


async def test_a_response_is_reused_as_far_as_its_headers_allow(origin, fetch):
    fresh, revalidated, downloaded = [200], [200, 304], [200, 200]
    for number, (headers, statuses) in enumerate(
        [
            ({}, downloaded),
            (ETAG, revalidated),
            ({"ETag": 'W/"1"', "Vary": "Accept, Origin"}, revalidated),
            ({"ETag": "x" * 300}, downloaded),
            ({"ETag": '"é"'}, downloaded),
            ({"Last-Modified": date(60)}, revalidated),
            ({"Last-Modified": date(0), "Date": date(0)}, downloaded),
            ({"Last-Modified": "yesterday"}, downloaded),
            ({"Cache-Control": "public, max-age=60"}, fresh),
            ({"Cache-Control": 'MAX-AGE="' + "9" * 200 + '"'}, fresh),
            ({"Expires": date(-60), "Date": date(0)}, fresh),
            (ETAG | {"Expires": "0"}, revalidated),
            (ETAG | {"Expires": date(-60), "Cache-Control": "max-age=0"}, revalidated),
            (ETAG | {"Cache-Control": "max-age=60, s-maxage=0"}, revalidated),
            (ETAG | {"Cache-Control": "max-age=60", "Age": "60"}, revalidated),
            (ETAG | {"Cache-Control": "max-age=60", "Date": date(60)}, revalidated),
            (ETAG | {"Cache-Control": "max-age=60, no-cache"}, revalidated),
            (ETAG | {"Cache-Control": "max-age=soon"}, revalidated),
            (ETAG | {"Cache-Control": "max-age=60, no-store"}, downloaded),
            (ETAG | {"Cache-Control": "Private, max-age=60"}, downloaded),
            (ETAG | {"Cache-Control": "max-age=60", "Vary": "Accept, *"}, downloaded),
        ]
    ):
        origin.headers, origin.statuses = headers, []
        assert [await fetch(f"{origin.url}?{number}") for _ in range(2)] == [sha256(CAT)] * 2
        assert origin.statuses == statuses, headers


async def test_freshness_runs_out_and_a_304_renews_it_or_ends_the_reuse(origin, fetch, clock):
    origin.headers = ETAG | {"Cache-Control": "max-age=60"}
    for seconds in (0, 59, 61, 120):
        clock.seconds = seconds
        await fetch()
    assert origin.statuses == [200, 304]
    clock.seconds, origin.headers_of_304 = 200, {"Cache-Control": "no-store"}
    await fetch()
    await fetch()
    assert origin.statuses == [200, 304, 304, 200]


async def test_a_changed_file_is_noticed_and_namespaces_are_apart(origin, fetch):
    assert await fetch() == sha256(CAT)
    origin.file, origin.headers = DOG, {"ETag": '"2"'}
    assert [await fetch(), await fetch(), await fetch(namespace="another")] == [sha256(DOG)] * 3
    assert origin.statuses == [200, 200, 304, 200]


async def test_a_304_about_another_file_confirms_nothing(origin, fetch):
    """A file is rolled back to an older one, and its server compares only the dates."""
    origin.headers = {"Last-Modified": date(60)}
    assert await fetch() == sha256(CAT)
    origin.file, origin.headers_of_304 = DOG, {"Last-Modified": date(600)}
    assert await fetch() == sha256(DOG)

    origin.headers, origin.headers_of_304 = ETAG, {"ETag": 'W/"1"'}  # the same, marked as weak
    assert [await fetch(), await fetch()] == [sha256(DOG)] * 2
    origin.file, origin.headers, origin.headers_of_304 = CAT, {"ETag": 'W/"1"'}, {"ETag": '"2"'}
    assert await fetch() == sha256(CAT)
    assert origin.statuses == [200, 304, 200, 200, 304, 304, 200]


async def test_a_known_url_passes_the_host_checks_again(origin, fetch, monkeypatch):
    moved = f"http://{origin.host}/moved"
    assert [await fetch(moved), await fetch(moved)] == [sha256(CAT)] * 2
    assert origin.statuses == [302, 200, 302, 304]
    origin.location = f"ftp://{origin.host}/a"
    with pytest.raises(InvalidImageError, match="not allowed"):
        await fetch(moved)
    monkeypatch.setattr(public_addresses, "is_public", lambda address: False)
    with pytest.raises(InvalidImageError, match="not allowed"):
        await fetch()


def test_the_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(link_cache, "_MAX_LINKS", 2)
    cache = link_cache.LinkCache()
    for url in "abc":
        cache.put("default", url, sha256(CAT), {"etag": "1"})
    assert [bool(cache.get("default", url)) for url in "abc"] == [False, True, True]


async def test_a_later_turn_costs_no_download_unless_the_embedding_is_gone(
    services, tiny, origin, monkeypatch
):
    gateway = await services.gateway(tiny, allowed_image_hosts=origin.host)

    async def ask(second=origin.url):
        origin.statuses.clear()
        content = [{"type": "image_url", "image_url": {"url": url}} for url in (origin.url, second)]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        reply = (await gateway.http.post("/v1/chat/completions", json=body)).json()
        if "error" in reply:
            return reply["error"]["message"]
        image = reply["mmstitch"]["images"][0]
        return image["sha256"], image["cache"], origin.statuses

    assert await ask() == (sha256(CAT), "miss", [200])
    assert await ask() == (sha256(CAT), "memory", [304])
    await gateway.client.evict([CAT])
    assert await ask() == (sha256(CAT), "miss", [304, 200])
    await gateway.client.evict([CAT])
    assert await ask(f"sha256:{sha256(CAT)}") == (sha256(CAT), "miss", [304, 200])

    lookup = FleetCache.lookup

    async def lose_it_after_the_lookup(cache, image_hash):
        status = await lookup(cache, image_hash)
        await cache.evict([image_hash])
        return status

    monkeypatch.setattr(FleetCache, "lookup", lose_it_after_the_lookup)
    assert await ask() == (sha256(CAT), "miss", [304, 200])
    origin.file = DOG  # between the 304 and the download
    assert await ask() == "image 1 has just changed at its URL; try again"
    assert await ask() == (sha256(DOG), "miss", [304, 200])
