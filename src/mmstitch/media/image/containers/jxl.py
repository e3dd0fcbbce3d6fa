"""A JPEG XL file's header, as ISO/IEC 18181-1 lays it out.

The decoder has no call that reads the header alone, and the tokenizer need not install it.
"""

from dataclasses import dataclass

from PIL import ImageFile

from mmstitch.errors import InvalidImageError
from mmstitch.media.image.colour import BT709, LINEAR, SRGB, ColourCodes
from mmstitch.media.image.containers.boxes import boxes
from mmstitch.types.layout import Size

CODESTREAM = b"\xff\x0a"
CONTAINER = b"\0\0\0\x0cJXL \r\n\x87\n"

# A number's first two bits choose one of four codings: a least value, and bits to add to it.
_Codings = tuple[tuple[int, int], tuple[int, int], tuple[int, int], tuple[int, int]]
_SIDE: _Codings = ((1, 9), (1, 13), (1, 18), (1, 30))
_ENUM: _Codings = ((0, 0), (1, 0), (2, 4), (18, 6))
_CHROMATICITY: _Codings = ((0, 19), (2**19, 19), (2**20, 20), (2**21, 21))
_ASPECT_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}
_ALPHA, _SPOT_COLOUR, _BLACK, _FILTER_ARRAY = 0, 2, 4, 5  # kinds of extra channel
_GREY, _XYB = 1, 2  # colour spaces
_CUSTOM = 2  # a white point, or primaries
_SRGB = ColourCodes(BT709, SRGB)


@dataclass(frozen=True)
class JxlInfo:
    """What the header says. The defaults are the format's."""

    size: Size  # as stored
    orientation: int = 1
    is_animated: bool = False
    bit_depth: int = 8
    is_grey: bool = False
    alpha_index: int | None = None  # among the extra channels
    is_premultiplied: bool = False
    colour: ColourCodes = _SRGB  # of the decoder's output


class JxlImageFile(ImageFile.ImageFile):
    """A header in the form that Pillow gives for the other formats. It cannot `load`."""

    format = "JXL"

    def _open(self) -> None:
        assert self.fp is not None
        self.jxl = _read_info(_Bits(codestream(self.fp.read())[len(CODESTREAM) :]))
        self._size = self.jxl.size
        self._mode = "RGB"
        self.is_animated = self.jxl.is_animated


def codestream(data: bytes) -> bytes:
    """The picture without the container, whose other boxes hold only metadata."""
    if data.startswith(CODESTREAM):
        return data
    index_bytes = {b"jxlc": 0, b"jxlp": 4}  # the whole, or one part
    return b"".join(
        data[box.body + index_bytes[box.kind] : box.end]
        for box in boxes(data)
        if box.kind in index_bytes
    )


class _Bits:
    """Reads fields from the least significant bit of each byte on."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._position = 0

    def read(self, count: int) -> int:
        first, shift = divmod(self._position, 8)
        self._position += count
        if self._position > 8 * len(self._data):
            raise EOFError("the header is cut short")
        window = int.from_bytes(self._data[first : first + count // 8 + 2], "little")
        return window >> shift & ((1 << count) - 1)

    def flag(self) -> bool:
        return bool(self.read(1))

    def number(self, codings: _Codings) -> int:
        least, count = codings[self.read(2)]
        return least + self.read(count)


def _read_info(bits: _Bits) -> JxlInfo:
    size = _read_size(bits)
    if bits.flag():  # all is at its default
        return JxlInfo(size)
    orientation, is_animated = 1, False
    if bits.flag():
        orientation = 1 + bits.read(3)
        if bits.flag():
            _read_size(bits)  # a suggestion for display
        if bits.flag():
            _skip_preview(bits)
        if is_animated := bits.flag():
            _skip_animation(bits)
    bit_depth = _read_bit_depth(bits)
    bits.flag()  # whether 16 bits suffice for the decoder's buffers
    channel_count = bits.number(((0, 0), (1, 0), (2, 4), (1, 12)))
    channels = [_read_extra_channel(bits) for _ in range(channel_count)]
    kinds = [kind for kind, _ in channels]
    if _BLACK in kinds:
        raise InvalidImageError("the JPEG XL file is in CMYK; save it as RGB")
    alpha_index = kinds.index(_ALPHA) if _ALPHA in kinds else None
    is_grey, colour = _read_colour(bits, is_xyb=bits.flag())
    return JxlInfo(
        size=size,
        orientation=orientation,
        is_animated=is_animated,
        bit_depth=bit_depth,
        is_grey=is_grey,
        alpha_index=alpha_index,
        is_premultiplied=alpha_index is not None and channels[alpha_index][1],
        colour=colour,
    )


def _read_size(bits: _Bits) -> Size:
    is_small = bits.flag()

    def side() -> int:
        return 8 * (1 + bits.read(5)) if is_small else bits.number(_SIDE)

    height = side()
    if ratio := _ASPECT_RATIOS.get(bits.read(3)):
        return Size(height * ratio[0] // ratio[1], height)
    return Size(side(), height)


def _skip_preview(bits: _Bits) -> None:
    in_eighths: _Codings = ((16, 0), (32, 0), (1, 5), (33, 9))
    side = in_eighths if bits.flag() else ((1, 6), (65, 8), (321, 10), (1345, 12))
    bits.number(side)
    if bits.read(3) not in _ASPECT_RATIOS:
        bits.number(side)


def _skip_animation(bits: _Bits) -> None:
    bits.number(((100, 0), (1000, 0), (1, 10), (1, 30)))  # ticks
    bits.number(((1, 0), (1001, 0), (1, 8), (1, 10)))  # in so many seconds
    bits.number(((0, 0), (0, 3), (0, 16), (0, 32)))  # loops
    bits.flag()  # whether frames have timecodes


def _read_bit_depth(bits: _Bits) -> int:
    if not bits.flag():
        return bits.number(((8, 0), (10, 0), (12, 0), (1, 6)))
    float_bits = bits.number(((32, 0), (16, 0), (24, 0), (1, 6)))
    bits.read(4)  # how many are the exponent's
    return float_bits


def _read_extra_channel(bits: _Bits) -> tuple[int, bool]:
    """Its kind, and whether it is an alpha by which the colours are already multiplied."""
    if bits.flag():
        return _ALPHA, False
    kind = bits.number(_ENUM)
    _read_bit_depth(bits)
    bits.number(((0, 0), (3, 0), (4, 0), (1, 3)))  # its subsampling
    bits.read(8 * bits.number(((0, 0), (0, 4), (16, 5), (48, 10))))  # its name
    if kind == _SPOT_COLOUR:
        bits.read(4 * 16)
    if kind == _FILTER_ARRAY:
        bits.number(((1, 0), (0, 2), (3, 4), (19, 8)))
    return kind, kind == _ALPHA and bits.flag()


def _read_colour(bits: _Bits, is_xyb: bool) -> tuple[bool, ColourCodes]:
    """Whether the picture is grey, and the codes of what the decoder gives for it."""
    if bits.flag():
        return False, _SRGB
    has_icc_profile = bits.flag()
    space = bits.number(_ENUM)
    if has_icc_profile:
        # A lossy file is stored in XYB, which libjxl turns into linear sRGB if it has a profile.
        return space == _GREY, ColourCodes(BT709, LINEAR if is_xyb else SRGB)
    if space == _XYB:
        return False, _SRGB
    if bits.number(_ENUM) == _CUSTOM:  # the white point
        _skip_chromaticities(bits, 1)
    primaries = BT709 if space == _GREY else bits.number(_ENUM)
    if primaries == _CUSTOM:
        _skip_chromaticities(bits, 3)
    return space == _GREY, ColourCodes(primaries, _read_transfer(bits))


def _read_transfer(bits: _Bits) -> int:
    if not bits.flag():
        return bits.number(_ENUM)
    exponent = bits.read(24) / 10**7
    return LINEAR if exponent == 1 else SRGB


def _skip_chromaticities(bits: _Bits, count: int) -> None:
    for _ in range(2 * count):
        bits.number(_CHROMATICITY)
