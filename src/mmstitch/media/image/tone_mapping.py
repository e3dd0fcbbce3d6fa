"""Turns PQ and HLG samples into what an ordinary screen shows: sRGB.

The samples become light as ITU-R BT.2100 defines, and BT.2408's reference white becomes the
screen's white. If the picture has anything brighter, BT.2390's curve compresses the upper tones
to make room for it. The curve acts on a pixel's largest channel, which keeps the hue.
"""

from functools import cache

import numpy as np
import numpy.typing as npt

from mmstitch.media.image.colour import BT709, BT2020, DCI_P3, DISPLAY_P3, HLG, PQ, ColourCodes

Floats = npt.NDArray[np.float32]
Codes = npt.NDArray[np.uint16]

_WHITE_NITS = 203
_PQ_NITS = 10_000
_PQ_M1, _PQ_M2 = 2610 / 16384, 2523 / 32
_PQ_C1, _PQ_C2, _PQ_C3 = 3424 / 4096, 2413 / 128, 2392 / 128
_HLG_NITS, _HLG_GAMMA = 1000, 1.2  # of the reference display
_HLG_A, _HLG_B, _HLG_C = 0.17883277, 0.28466892, 0.55991073

_D65 = (0.3127, 0.3290)
_P3 = ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060))
_CHROMATICITIES = {  # of red, green and blue
    BT709: ((0.640, 0.330), (0.300, 0.600), (0.150, 0.060)),
    BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    DCI_P3: _P3,
    DISPLAY_P3: _P3,
}
_PEAK_PERCENTILE = 99.9  # a few glints are clipped, and do not darken all the rest
_STEPS = 2**16 - 1  # of the lookup tables whose index is light


class ToneMapper:
    """The conversion of one picture, whose peak it measures. Light is in reference whites."""

    def __init__(self, colour: ColourCodes, largest_code: int, overview: Codes) -> None:
        """`overview` is (3, pixels): pixels from all over the picture."""
        self._is_hlg = colour.transfer == HLG
        signal = np.arange(largest_code + 1) / largest_code
        if not colour.is_full_range:
            signal = np.clip((signal * largest_code / (largest_code + 1) * 256 - 16) / 219, 0, 1)
        light = _pq_to_nits(signal) / _WHITE_NITS if colour.transfer == PQ else _hlg_scene(signal)
        self._light_of_code = light.astype(np.float32)
        to_xyz = _to_xyz(colour.primaries)
        self._luminance_weights = to_xyz[1].astype(np.float32)
        self._to_bt709 = np.einsum("ij,jk", _inverse(_to_xyz(BT709)), to_xyz).astype(np.float32)
        brightest = self._light(overview).max(axis=0)
        self._peak = max(1.0, float(np.percentile(brightest, _PEAK_PERCENTILE)))
        self._gains = _gains(self._peak)

    def __call__(self, codes: Codes) -> npt.NDArray[np.uint8]:
        """(3, pixels) -> (3, pixels)."""
        light = self._light(codes)
        brightest = light.max(axis=0)
        gain = self._gains.take(_steps(brightest / self._peak))
        light *= gain / np.maximum(brightest / self._peak, 1)
        return to_srgb(_mix(self._to_bt709, light))

    def _light(self, codes: Codes) -> Floats:
        light: Floats = self._light_of_code.take(codes, mode="clip")
        if self._is_hlg:  # from the scene's light to the display's
            (luminance,) = _mix(self._luminance_weights[None], light)
            light *= luminance ** (_HLG_GAMMA - 1) * (_HLG_NITS / _WHITE_NITS)
        return light


def to_srgb(light: Floats) -> npt.NDArray[np.uint8]:
    """Linear light, clipped to between 0 and 1, as 8-bit sRGB."""
    return _srgb_table().take(_steps(light))


@cache
def _srgb_table() -> npt.NDArray[np.uint8]:
    light = np.linspace(0, 1, _STEPS + 1)
    signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    table: npt.NDArray[np.uint8] = np.rint(255 * signal).astype(np.uint8)
    return table


def _steps(fractions: Floats) -> Codes:
    return (np.clip(fractions, 0, 1) * _STEPS + 0.5).astype(np.uint16)


def _mix(matrix: Floats, channels: Floats) -> Floats:
    """matrix @ channels. BLAS would reserve buffers, and round in another way on each CPU."""
    red, green, blue = channels
    mixed: Floats = matrix[:, :1] * red + matrix[:, 1:2] * green + matrix[:, 2:] * blue
    return mixed


def _gains(peak: float) -> Floats:
    """For each step of light up to `peak`, the factor by which BT.2390's EETF dims it."""
    if peak == 1:
        return np.ones(_STEPS + 1, np.float32)
    nits = np.linspace(0, peak * _WHITE_NITS, _STEPS + 1)[1:]
    signal = _nits_to_pq(nits)
    source_peak = signal[-1]
    target_peak = _nits_to_pq(np.array(_WHITE_NITS))
    knee = 1.5 * target_peak - 0.5 * source_peak
    # A Hermite spline, which leaves the knee with a slope of 1 and meets the peak with none.
    t = np.clip((signal - knee) / max(source_peak - knee, 1e-9), 0, 1)
    compressed = knee + (target_peak - knee) * (1 - (1 - t) ** 3)
    gains = _pq_to_nits(np.where(signal > knee, compressed, signal)) / nits
    return np.concatenate([[1], gains]).astype(np.float32)


def _pq_to_nits(signal: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    root = signal ** (1 / _PQ_M2)
    return _PQ_NITS * (np.maximum(root - _PQ_C1, 0) / (_PQ_C2 - _PQ_C3 * root)) ** (1 / _PQ_M1)


def _nits_to_pq(nits: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    power = (nits / _PQ_NITS) ** _PQ_M1
    return ((_PQ_C1 + _PQ_C2 * power) / (1 + _PQ_C3 * power)) ** _PQ_M2


def _hlg_scene(signal: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    bright = (np.exp((signal - _HLG_C) / _HLG_A) + _HLG_B) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright)


def _to_xyz(primaries: int) -> npt.NDArray[np.float64]:
    """The matrix from linear RGB to CIE XYZ. Unknown primaries are taken for BT.2100's."""
    points = (*_CHROMATICITIES.get(primaries, _CHROMATICITIES[BT2020]), _D65)
    xyz = np.array([(x / y, 1, (1 - x - y) / y) for x, y in points]).T
    colours, white = xyz[:, :3], xyz[:, 3]
    return np.asarray(colours * (_inverse(colours) * white).sum(axis=1))


def _inverse(matrix: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    """Of a 3x3 matrix. np.linalg ends the process if BLAS cannot reserve its buffers."""
    columns = matrix.T
    cofactors = np.cross(columns[[1, 2, 0]], columns[[2, 0, 1]])
    return np.asarray(cofactors / (cofactors[0] * columns[0]).sum())
