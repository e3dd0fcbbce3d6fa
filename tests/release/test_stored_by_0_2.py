"""What release 0.2 added to the stored formats. Never regenerate these files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mmstitch import Size
from mmstitch.cache.files.tier import open_store
from mmstitch.cache.keys import Key
from mmstitch.cache.redis.tier import open_redis
from mmstitch.models.video_variants import VideoVariants
from mmstitch.settings import StoreSettings
from mmstitch_cli.warm.ledger import Ledger
from mmstitch_encoder.video_pipeline import VideoPipeline
from mmstitch_encoder.weights import SafetensorsFiles
from tests.support.mistral_layout import MistralReference
from tests.support.services import Embedder, open_model

STORED = Path(__file__).parents[1] / "data" / "stored" / "release-0.2"
FINGERPRINTS = json.loads((STORED / "fingerprints.json").read_text())


class Ones(SafetensorsFiles):
    """A checkpoint's tensors, with values that are the same on any machine."""

    def read(self, name):
        return torch.ones_like(super().read(name))


def fingerprints_of(folder):
    embedder = Embedder(folder, source=Ones(open_model(folder).checkpoint))
    fingerprints = {"images": embedder.pipeline.fingerprint}
    variants = VideoVariants(embedder.model.checkpoint, {})
    if variants.takes_video:
        fingerprints["videos"] = VideoPipeline(embedder.pipeline).fingerprint(variants.of({}))
    return fingerprints


@pytest.mark.parametrize("name", FINGERPRINTS)
def test_each_family_keeps_its_fingerprints_and_so_its_entries(checkpoint, name):
    assert fingerprints_of(checkpoint(name)) == FINGERPRINTS[name]


def test_mistrals_layout_keeps_its_fingerprint(tmp_path):
    MistralReference(tmp_path)
    assert fingerprints_of(tmp_path) == {"images": "ed5e2a7ebb42cfac696cc68c078e4470"}


async def test_a_videos_entry_is_read_whole_from_redis_and_the_store(redis_server, tmp_path):
    stored = json.loads((STORED / "video_entry.json").read_text())
    fields = {name: bytes.fromhex(value) for name, value in stored["fields_hex"].items()}
    redis_server.client.hset(stored["key"], mapping=fields)
    shutil.copytree(STORED / "store", tmp_path / "store")
    (file,) = (tmp_path / "store").rglob("*.safetensors")
    redis = open_redis(redis_server.settings)
    store = open_store(StoreSettings(store_url=str(tmp_path / "store")), "unused")
    for tier in (redis, store):
        entry = await tier.get(Key.parse(stored["key"]))
        await tier.close()
        assert (entry.header.video.frame_count, entry.header.video.size) == (4, Size(32, 32))
        assert entry.header.cost.tower_seconds > 0
        assert bytes(entry.data) == load_file(file)["embedding"].numpy().tobytes()


def test_a_report_with_the_users_ids_is_read_whole_and_kept(tmp_path):
    path = shutil.copy(STORED / "report.jsonl", tmp_path)
    with Ledger(Path(path)) as ledger:
        assert ledger.previous("clip.mp4").id == "007"
    assert Path(path).read_text() == (STORED / "report.jsonl").read_text()
