"""`mmstitch serve`."""

from mmstitch.runtime.serving import run_until_signal
from mmstitch.settings import EncoderSettings, GatewaySettings, TokenizerSettings
from mmstitch_cli.extras import require_extra


def tokenizer(settings: TokenizerSettings) -> None:
    """Expand image placeholders, over gRPC."""
    from mmstitch_tokenizer.app import running

    run_until_signal("tokenizer", settings.server, running(settings))


def encoder(settings: EncoderSettings) -> None:
    """Encode images behind a cache, over gRPC."""
    require_extra("encoder")
    from mmstitch_encoder.app import running

    run_until_signal("encoder", settings.server, running(settings))


def gateway(settings: GatewaySettings) -> None:
    """Stitch tokens and embeddings for a language model, over HTTP and gRPC."""
    if settings.llm.backend == "local":
        require_extra("local")
    from mmstitch_gateway.app import running

    run_until_signal("gateway", settings.server, running(settings))
