"""The names that a service may list under `features` in its GetInfo reply.

A caller uses a method or a request field that is newer than release 0.1 only with a peer that
lists its feature. Release 0.1's services would drop the field, and later ones refuse the request.
"""

from mmstitch.errors import IncompatibleError, UnsupportedError
from mmstitch.types.prompt import Chat, Prompt

GET_OR_ENCODE = "get_or_encode"  # an encoder has the method GetOrEncode
IMAGE_OPTIONS = "image_options"  # a tokenizer or an encoder reads a request's `image_options`
PLAIN_TEXT = "plain_text"  # a tokenizer has the methods EncodeText and DecodeTokens
ALIASES = "aliases"  # an encoder has the methods SetAlias and GetAlias
ADD_SPECIAL_TOKENS = "add_special_tokens"  # a tokenizer or a gateway reads that field of a chat
TOOL_REFERENCES = "tool_references"  # a tokenizer or a gateway reads that kind of message part
WARM_BATCH = "warm_batch"  # an encoder or a gateway has the method WarmBatch
VIDEO = "video"  # a service reads the fields for videos, and can serve them
STORE = "store"  # an encoder has a --store-url
TEXT_SETTINGS = "text_settings"  # a tokenizer has settings under which its IDs differ from 0.1's

# What a gateway that lists VIDEO answers about a video, if none of its encoders can take one.
NO_VIDEO_ERRORS = (IncompatibleError, UnsupportedError)


def features_for(prompt: Prompt, has_videos: bool = False) -> list[str]:
    """Those that a service must list, to be sent this prompt."""
    features = []
    if isinstance(prompt, Chat) and prompt.add_special_tokens:
        features.append(ADD_SPECIAL_TOKENS)
    if isinstance(prompt, Chat) and any(message.has_tool_references for message in prompt.messages):
        features.append(TOOL_REFERENCES)
    if has_videos or (isinstance(prompt, Chat) and prompt.video_indices):
        features.append(VIDEO)
    return features


def describe_lack(peer: str, feature: str) -> str:
    """The message for a peer that does not list a feature."""
    remedy = "upgrade it"
    if feature == VIDEO:
        remedy = "it needs a model that takes video, and a current release with mmstitch[video]"
    return f"{peer} lacks the feature {feature!r}; {remedy}"
