"""The dashboard's queries, in a real Prometheus that scrapes a running fleet."""

import itertools
import json
import math
import re
from pathlib import Path

import httpx
import pytest
import yaml

from mmstitch import Sampling
from tests.support import needs
from tests.support.fleet import Processes
from tests.support.pictures import png
from tests.support.processes import Process, RedisServer, free_ports, wait_until

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("dashboard")]

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy/monitoring/dashboard.json").read_text())
PANELS = {panel["title"]: panel for panel in DASHBOARD["panels"]}
NAMESPACE = "vision"
# A healthy fleet gives these a line at zero.
FAULTS = ("Refusals", "Failovers", "Cache faults")
# And these are at zero between requests.
LOADS = ("Encoder queues, in tokens", "Load limits in use, on the fullest replica")


class Prometheus(Process):
    """It labels its targets with a namespace, as it does in Kubernetes."""

    def __init__(self, folder, services):
        targets = [f"127.0.0.1:{service.port + 2}" for service in services]
        job = {
            "job_name": "mmstitch",
            "static_configs": [{"targets": targets, "labels": {"namespace": NAMESPACE}}],
        }
        config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_ports()}"
        self._url = f"http://{address}/api/v1/query"
        flags = (f"--config.file={folder / 'prometheus.yaml'}", f"--web.listen-address={address}")
        super().__init__(*flags, program=needs.program("prometheus"))

    def series(self, query, namespace=NAMESPACE):
        """The labels and value of each series that has a number, as Grafana would ask for them."""
        query = query.replace("$namespace", namespace).replace("$__rate_interval", "5m")
        reply = httpx.get(self._url, params={"query": query}, trust_env=False)
        assert reply.is_success, reply.text
        found = [(one["metric"], float(one["value"][1])) for one in reply.json()["data"]["result"]]
        return [(labels, value) for labels, value in found if math.isfinite(value)]

    def wait_for_scrapes(self, count):
        """Until each of so many services has been scraped anew."""
        self.wait_for("Server is ready to receive web requests")
        (_, now), *_ = self.series("vector(time())")
        fresh = f"timestamp(up) > {now} and up == 1"
        wait_until(lambda: len(self.series(fresh)) == count, "the scrapes")


def send_traffic(client, redis, seed):
    """Requests of each outcome that the first token's panels show, apart from a join."""

    def ask(*images):
        answer = client.generate("What?", images, Sampling(2))
        return [report.tier for report in answer.summary.images]

    new, stored, shared = (png(width, 40, seed) for width in (70, 80, 90))
    client.warm(stored)
    redis.client.flushall()
    client.warm(shared)
    assert ask() == []
    tiers = [tier for image in (new, new, stored, shared) for tier in ask(image)]
    assert tiers == ["miss", "memory", "store", "redis"]


@pytest.fixture(scope="module")
def prometheus(tiny, redis_program, tmp_path_factory):
    needs.program("prometheus")
    folder = tmp_path_factory.mktemp("dashboard")
    with RedisServer(redis_program) as redis, Processes() as processes:
        tokenizer = processes.serve("tokenizer", tiny)
        encoder = processes.encoder(tiny, redis, "--store-url", folder / "store")
        gateway = processes.gateway(tiny, [tokenizer], [encoder], "--backend", "local")
        services = (tokenizer, encoder, gateway)
        with Prometheus(folder, services) as prometheus:
            gateway.ready()
            for seed in range(2):  # a rate needs two scrapes of a series
                send_traffic(gateway.client, redis, seed)
                prometheus.wait_for_scrapes(len(services))
            yield prometheus


@pytest.mark.parametrize("title", PANELS)
def test_each_query_of_a_panel_has_data_with_the_labels_of_its_legend(prometheus, title):
    assert PANELS[title]["targets"]
    for target in PANELS[title]["targets"]:
        series = prometheus.series(target["expr"])
        assert series, target["expr"]
        if title not in FAULTS + LOADS:
            assert max(value for _, value in series) > 0, target["expr"]
        for labels, _ in series:
            assert set(re.findall("{{(.+?)}}", target["legendFormat"])) <= labels.keys()
        assert not prometheus.series(target["expr"], namespace="another")


def test_the_first_token_has_a_line_for_each_source_that_served(prometheus):
    (target,) = PANELS["First token by source, p50"]["targets"]
    tiers = {labels["tier"] for labels, _ in prometheus.series(target["expr"])}
    assert tiers == {"none", "miss", "memory", "store", "redis"}


def test_the_namespace_menu_lists_the_fleets(prometheus):
    (menu,) = [v for v in DASHBOARD["templating"]["list"] if v["name"] == "namespace"]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", menu["query"]).groups()
    assert {labels[label] for labels, _ in prometheus.series(metric)} == {NAMESPACE}


def test_panels_have_their_own_ids_titles_and_places():
    panels = DASHBOARD["panels"]
    assert len({panel["id"] for panel in panels}) == len(PANELS) == len(panels)
    cells = [
        cell
        for x, y, width, height in (map(panel["gridPos"].get, "xywh") for panel in panels)
        for cell in itertools.product(range(x, x + width), range(y, y + height))
    ]
    assert len(set(cells)) == len(cells)
    assert max(x for x, _ in cells) < 24
