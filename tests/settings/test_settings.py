from collections import defaultdict

import pytest
from pydantic import ValidationError

from mmstitch import settings
from mmstitch.errors import SetupError
from mmstitch.settings import (
    ClientSettings,
    ConnectorSettings,
    EncoderSettings,
    GatewaySettings,
    Settings,
    TokenizeSettings,
    UpSettings,
)

GATEWAY = {"model": "m", "port": 8000, "tokenizer": "t:1", "encoder": "e:2"}
SETTINGS_CLASSES = [
    kind
    for kind in vars(settings).values()
    if isinstance(kind, type) and issubclass(kind, Settings)
]


def test_flat_names_reach_their_groups_at_any_depth():
    loaded = EncoderSettings.load(
        model="m", port="9000", connector_port="9001", redis_timeout_seconds="0.5"
    )
    assert loaded.checkpoint.model == "m"
    assert loaded.server.port == 9000
    assert loaded.connector_port == 9001
    assert loaded.cache.redis.redis_timeout_seconds == 0.5


def test_a_flag_beats_a_variable_which_beats_the_default(monkeypatch):
    monkeypatch.setenv("MMSTITCH_MAX_IMAGE_SIDE", "100")
    monkeypatch.setenv("MMSTITCH_MAX_IMAGE_BYTES", "not even a number")
    limits = TokenizeSettings.load(model="m", max_image_bytes=7).limits
    assert limits.max_image_bytes == 7
    assert limits.max_image_side == 100
    assert limits.max_request_images == 64


def test_a_variable_that_is_empty_or_is_for_another_command_is_ignored(monkeypatch):
    monkeypatch.setenv("MMSTITCH_GATEWAY", "")
    monkeypatch.setenv("MMSTITCH_PORT", "tcp://10.0.0.1:80")
    assert ClientSettings.load().gateway == "127.0.0.1:8001"


def test_a_variable_with_a_groups_name_is_no_setting(monkeypatch):
    monkeypatch.setenv("MMSTITCH_REDIS", '{"redis_timeout_seconds": 9}')
    assert ConnectorSettings.load().redis.redis_timeout_seconds == 2


def test_lists_and_options_in_variables_are_split_at_commas(monkeypatch):
    monkeypatch.setenv("MMSTITCH_ENCODER", "a:1, [::1]:2,")
    monkeypatch.setenv("MMSTITCH_IMAGE_OPTIONS", "min_pixels=4, max_pixels = 9")
    monkeypatch.setenv("MMSTITCH_BACKEND_URL", "http://a:1/v1/,https://b")
    loaded = GatewaySettings.load(model="m", port=8000, tokenizer="t:1", backend="vllm")
    assert loaded.peers.encoder == ["a:1", "[::1]:2"]
    assert loaded.checkpoint.image_options == {"min_pixels": "4", "max_pixels": "9"}
    assert loaded.llm.backend_url == ["http://a:1", "https://b"]


def test_a_secret_from_a_file_loses_its_bom_and_newline_and_is_never_printed(monkeypatch):
    monkeypatch.setenv("MMSTITCH_REDIS_PASSWORD", "\N{BYTE ORDER MARK}hunter2\r\n")
    loaded = ConnectorSettings.load()
    assert loaded.redis.redis_password.get_secret_value() == "hunter2"
    assert "hunter2" not in repr(loaded)


def test_one_flag_sets_every_group_that_has_its_name():
    loaded = UpSettings.load(model="m", dtype="float16")
    assert (loaded.pipeline.dtype, loaded.llm.dtype) == ("float16", "float16")


def test_flat_values_load_as_the_same_settings():
    loaded = UpSettings.load(model="m", redis_url="redis://r", image_options="a=1", port=9000)
    assert UpSettings.load(**dict(loaded.flat_values())) == loaded


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"port": 65535}, "--port (or MMSTITCH_PORT): Input should be less than 65535"),
        ({"encoder": "e:1,e"}, "--encoder (or MMSTITCH_ENCODER): an address is HOST:PORT, not 'e'"),
        ({"image_options": "a"}, "--image-options (or MMSTITCH_IMAGE_OPTIONS): write each option"),
        ({"backend": "vllm"}, "--backend-url (or MMSTITCH_BACKEND_URL): --backend vllm needs it"),
        ({"backend_url": "http://a"}, "--backend-url (or MMSTITCH_BACKEND_URL): it needs --back"),
        ({"backend": "vlm", "backend_url": "http://a"}, "--backend (or MMSTITCH_BACKEND): "),
        ({"server": {}}, "'server' is not a setting; there are: model, "),
    ],
)
def test_a_bad_value_is_reported_by_its_flag_and_variable(given, message):
    with pytest.raises(SetupError) as raised:
        GatewaySettings.load(**GATEWAY | given)
    assert str(raised.value).startswith(message)


def test_a_missing_setting_is_named():
    with pytest.raises(SetupError, match=r"^--model \(or MMSTITCH_MODEL\): Field required"):
        TokenizeSettings.load()


def test_a_bad_secret_is_named_but_not_quoted(monkeypatch):
    monkeypatch.setenv("MMSTITCH_API_KEY", "hunter2\N{SECTION SIGN}")
    with pytest.raises(SetupError, match="--api-key") as raised:
        ClientSettings.load()
    assert "hunter2" not in str(raised.value)


def test_settings_cannot_change_once_loaded():
    with pytest.raises(ValidationError, match="frozen"):
        TokenizeSettings.load(model="m").limits.max_image_side = 1


@pytest.mark.parametrize("kind", SETTINGS_CLASSES)
def test_a_name_means_one_thing_within_a_command(kind):
    """A flag has one type and one default in its help, and an error is traced to it by name."""
    meanings = defaultdict(set)

    def collect(group):
        for name, field in group.model_fields.items():
            meanings[name].add(repr(field))
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                collect(field.annotation)

    collect(kind)
    assert [name for name, fields in meanings.items() if len(fields) > 1] == []
