"""What users have stored must open in every later version. Never regenerate these files."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from mmstitch.runtime.rpc.channels import open_channel
from mmstitch_cli.warm.ledger import Ledger
from mmstitch_gateway.peers.encoder import EncoderPeer
from tests.support.checkpoints import TINY
from tests.support.pictures import sha256
from tests.support.real_sizes import RandomTensors, vision_shapes, write_configs
from tests.support.services import Embedder, open_model

STORED = Path(__file__).parents[1] / "data" / "stored" / "v1"
RELEASED = Path(__file__).parents[1] / "data" / "released"


async def test_a_version_1_entry_is_found_under_its_key_and_read(services, redis_server):
    """This also holds the fingerprint still: under another, the entry would not be found."""
    model, stored = TINY / "deepseek_v41", json.loads((STORED / "entry.json").read_text())
    fields = {name: bytes.fromhex(value) for name, value in stored["fields_hex"].items()}
    redis_server.client.hset(stored["key"], mapping=fields)

    encoder = await services.encoder(model, redis_url=redis_server.url)
    peer = EncoderPeer(encoder.address, open_channel(encoder.address), open_model(model).identity)
    services.push_async_callback(peer.close)
    image_hash = sha256((model / "wide.png").read_bytes())
    embedding, report = await peer.get_embedding("", image_hash, None)
    assert report.cache == "redis"
    expected = load_file(model / "expected.safetensors")["wide.embeds"]
    np.testing.assert_allclose(embedding.numpy(), expected, atol=1e-4, rtol=0)


def fingerprint_of(preset, folder):
    tensors = RandomTensors(vision_shapes(write_configs(preset, folder, tiny=True)))
    tensors.read = lambda name: torch.ones(tensors.shapes[name])  # the same on any machine
    return Embedder(folder, source=tensors).pipeline.fingerprint


@pytest.mark.parametrize(
    ("preset", "released"), json.loads((STORED / "fingerprints.json").read_text()).items()
)
def test_each_family_keeps_its_fingerprint_and_so_its_entries(preset, released, tmp_path):
    assert fingerprint_of(preset, tmp_path) == released


@pytest.mark.parametrize(
    ("preset", "released"), json.loads((RELEASED / "identities.json").read_text()).items()
)
def test_each_family_keeps_the_identity_that_release_0_1_compares(preset, released, tmp_path):
    """Under another, old and new replicas would refuse each other during an upgrade."""
    identity = open_model(write_configs(preset, tmp_path)).identity
    assert dataclasses.asdict(identity) == released


def test_a_version_1_report_is_read_whole_and_kept(tmp_path):
    text, path = (STORED / "report.jsonl").read_text(), tmp_path / "report.jsonl"
    path.write_text(text)
    lines = list(map(json.loads, text.splitlines()))
    with Ledger(path) as ledger:
        for line in lines:
            assert ledger.previous(line["source"]).model_dump().items() >= line.items()
        assert len(list(ledger.members("shard.tar"))) == 2
    assert list(map(json.loads, path.read_text().splitlines())) == lines


async def test_a_version_1_file_of_the_store_is_found_and_read(services, tmp_path):
    model = TINY / "deepseek_v41"
    shutil.copytree(STORED.with_name("store-v1"), tmp_path, dirs_exist_ok=True)
    encoder = await services.encoder(model, store_url=str(tmp_path))
    peer = EncoderPeer(encoder.address, open_channel(encoder.address), open_model(model).identity)
    services.push_async_callback(peer.close)
    image_hash = sha256((model / "wide.png").read_bytes())
    embedding, report = await peer.get_embedding("", image_hash, None)
    assert report.tier == "store"
    expected = load_file(model / "expected.safetensors")["wide.embeds"]
    np.testing.assert_allclose(embedding.numpy(), expected, atol=1e-4, rtol=0)
