"""Refuses a request that has a field from a newer release.

protobuf sets such a field aside in silence. A service would then answer a question about a video
without the video, or read a new kind of message part as empty text.
"""

from functools import cache

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from mmstitch.errors import InvalidRequestError
from mmstitch.v1.prompt_pb2 import Chat


def check_known_fields(message: Message) -> None:
    """Raise InvalidRequestError if a message, or one inside it, has an unknown field.

    It reads only the fields that are messages, so it neither walks token IDs nor copies an image.
    Call it after `check_sizes`, which bounds how many unknown fields there can be.
    """
    if isinstance(message, Chat) and _is_all_known(message):
        return
    if unknown := UnknownFieldSet(message):
        raise unknown_field_error(message.DESCRIPTOR.full_name, unknown[0].field_number)
    for name, is_repeated in _message_fields(message.DESCRIPTOR):
        if is_repeated:
            for item in getattr(message, name):
                check_known_fields(item)
        elif message.HasField(name):
            check_known_fields(getattr(message, name))


def unknown_field_error(message_name: str, number: int) -> InvalidRequestError:
    """The refusal. It gives the field's number, because its name is not on the wire."""
    return InvalidRequestError(
        f"the request has field {number} of {message_name}, which is unknown to "
        "mmstitch at this release; upgrade the service, or leave the field out"
    )


def _is_all_known(chat: Chat) -> bool:
    """A shortcut in protobuf's C code, because a chat may have thousands of messages.

    It cannot say which field is unknown. It makes copies, so it would not suit images.
    """
    known = Chat()
    known.CopyFrom(chat)
    known.DiscardUnknownFields()
    return known.ByteSize() == chat.ByteSize()


@cache
def _message_fields(message_type: Descriptor) -> list[tuple[str, bool]]:
    """The name of each field that holds messages, and whether it is repeated.

    Maps are left out: those in requests hold only strings.
    """
    return [
        (field.name, field.is_repeated)
        for field in message_type.fields
        if field.message_type and not field.message_type.GetOptions().map_entry
    ]
