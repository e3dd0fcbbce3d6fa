"""Helm installs and upgrades the chart on a real API server. No pod runs."""

import json

import pytest

from tests.support import manifests
from tests.support.chart import CHART, EVERYTHING, MODEL

pytestmark = [pytest.mark.deploy, pytest.mark.xdist_group("one API server")]

KINDS = "deployments,jobs,services,networkpolicies,pvc,pdb,hpa,configmaps"
KINDS += ",scaledobjects,podmonitors,prometheusrules"


@pytest.fixture
def helm(cluster, chart):
    """Runs Helm in the namespace that enforces the restricted level. A warning fails the test."""

    def call(*arguments):
        done = cluster(*arguments, "--namespace=mmstitch", program=chart.program)
        complaints = [line for line in done.stderr.splitlines() if "symbolic link" not in line]
        assert (done.returncode, complaints) == (0, [])
        return done.stdout

    return call


@pytest.fixture
def live(cluster):
    def objects(release):
        selector = f"--selector={manifests.INSTANCE}={release}"
        return json.loads(cluster("get", KINDS, "-n=mmstitch", selector, "-o=json").stdout)["items"]

    return objects


def names(objects):
    return {(item["kind"], item["metadata"]["name"]) for item in objects}


def test_a_release_is_installed_upgraded_rolled_back_and_removed(helm, live, chart):
    notes = helm("install", "shop", CHART, f"--set=model={MODEL}")
    assert "http://shop-mmstitch.mmstitch:8000/v1" in notes
    assert "Redis has no password" in notes
    first = live("shop")
    assert names(first) == names(chart.render(release="shop"))

    helm("upgrade", "shop", CHART, f"--set=model={MODEL}")
    assert {item["metadata"].get("generation", 1) for item in live("shop")} == {1}

    notes = helm("upgrade", "shop", CHART, "--values", chart.values_file(EVERYTHING))
    assert "Redis has no password" not in notes
    assert names(live("shop")) == names(chart.render(EVERYTHING, release="shop"))

    helm(
        "upgrade", "shop", CHART, "--reuse-values", "--set=warm.sources={s3://other},warm.shards=3"
    )
    (job,) = manifests.of_kind(live("shop"), "Job")
    assert manifests.container([job], "warm")["args"][-1] == "s3://other"

    helm("rollback", "shop", "1")
    assert manifests.pods(live("shop")) == manifests.pods(first)

    helm("uninstall", "shop")
    claims = {("PersistentVolumeClaim", f"shop-mmstitch-{name}") for name in ("store", "models")}
    assert names(live("shop")) == claims


def test_releases_with_awkward_names_are_installed_side_by_side(helm, live, chart):
    values = EVERYTHING | {"warm": EVERYTHING["warm"] | {"shards": 9999}}
    for release in ("1234567", "qwen3.5-" + "x" * 45, "y" * 35):
        helm("install", release, CHART, "--values", chart.values_file(values))
        assert names(live(release)) == names(chart.render(values, release=release))


def test_strict_validation_knows_every_field(cluster, chart):
    text = chart.template(EVERYTHING, release="strict").stdout
    done = cluster("apply", "--validate=strict", "--dry-run=server", "-f", "-", stdin=text)
    assert (done.returncode, done.stderr) == (0, "")
