"""Which encoders share entries, with real processes over one Redis."""

import grpc

from mmstitch.v1 import embedding_pb2, encoder_pb2, encoder_pb2_grpc
from tests.support import checkpoints
from tests.support.checkpoints import altered, with_tensors
from tests.support.fleet import Processes
from tests.support.pictures import png
from tests.support.processes import wait_until

IMAGE = png(40, 30)


def encode(encoder, namespace=""):
    request = encoder_pb2.EncodeRequest(image={"data": IMAGE}, namespace=namespace)
    with grpc.insecure_channel(encoder.ready().address) as channel:
        first, *_ = encoder_pb2_grpc.EncoderServiceStub(channel).Encode(request)
    return embedding_pb2.CacheResult.Name(first.report.cache), first.report.pieces_encoded


def test_only_the_same_vision_side_in_the_same_namespace_hits(tmp_path, redis_server):
    # It has tiles, so the count of encoded pieces would show a hit on those too.
    model = checkpoints.llava_next(tmp_path / "model")
    untiled = checkpoints.pixtral(tmp_path / "pixtral")

    def nudged(part):
        def edit(tensors):
            tensors[min(name for name in tensors if part in name)].view(-1)[0] += 1

        return with_tensors(model, tmp_path / part, edit)

    def layer(config):
        config["vision_feature_layer"] = 2

    with Processes() as start:

        def encoder(folder, *flags):
            return start.encoder(folder, redis_server, *flags)

        first, plain = encoder(model), encoder(untiled)
        others = {
            "tower": encoder(nudged("vision_tower")),
            "projector": encoder(nudged("projector")),
            "dtype": encoder(model, "--dtype", "bfloat16"),
            "feature layer": encoder(altered(model, tmp_path / "layer", config=layer)),
        }
        # This picture is under either limit, so even its rows would be the same.
        other_option = encoder(untiled, "--image-options", "longest_edge=48")
        renamed = encoder(nudged("language_model"))

        cold = encode(first)
        assert (cold[0], encode(plain)) == ("CACHE_RESULT_MISS", ("CACHE_RESULT_MISS", 1))
        wait_until(lambda: redis_server.client.dbsize() == 2 + cold[1], "the background writes")
        assert {name: encode(other) for name, other in others.items()} == dict.fromkeys(
            others, cold
        )
        assert encode(other_option) == ("CACHE_RESULT_MISS", 1)
        assert encode(first, "another") == cold
        assert encode(renamed) == ("CACHE_RESULT_REDIS", 0)
