"""Model descriptions on the wire."""

from mmstitch.types.model_info import ModelIdentity, ModelInfo, WorstCase
from mmstitch.v1 import model_pb2
from mmstitch.wire.prompts import size_from_proto, size_to_proto


def identity_to_proto(identity: ModelIdentity) -> model_pb2.ModelIdentity:
    return model_pb2.ModelIdentity(
        revision=identity.revision or "",
        config_digest=identity.config_digest,
        image_options=identity.image_options,
    )


def identity_from_proto(identity: model_pb2.ModelIdentity) -> ModelIdentity:
    return ModelIdentity(
        revision=identity.revision or None,
        config_digest=identity.config_digest,
        image_options=dict(sorted(identity.image_options.items())),
    )


def require_expected(ours: ModelIdentity, expected: model_pb2.ModelIdentity, service: str) -> None:
    """Refuse a call that names another model. A call may name none."""
    if expected.ByteSize():
        ours.require(identity_from_proto(expected), service)


def info_to_proto(info: ModelInfo) -> model_pb2.ModelInfo:
    worst = info.worst_case
    return model_pb2.ModelInfo(
        name=info.name,
        family=info.family,
        identity=identity_to_proto(info.identity),
        context_length=info.context_length,
        embedding_width=info.embedding_width,
        worst_case=model_pb2.WorstCase(
            size=size_to_proto(worst.size),
            embedding_count=worst.embedding_count,
            token_count=worst.token_count,
        ),
    )


def info_from_proto(info: model_pb2.ModelInfo) -> ModelInfo:
    worst = info.worst_case
    return ModelInfo(
        name=info.name,
        family=info.family,
        identity=identity_from_proto(info.identity),
        context_length=info.context_length,
        embedding_width=info.embedding_width,
        worst_case=WorstCase(
            size=size_from_proto(worst.size),
            embedding_count=worst.embedding_count,
            token_count=worst.token_count or None,
        ),
    )
