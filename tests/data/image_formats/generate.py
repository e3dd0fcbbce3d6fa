"""Makes the files here whose encoders the tests do not have: `python generate.py`.

It needs cjxl (libjxl 0.7) and pillow-heif. The other files are drawings that were
generated together with those in ../images.
"""

import subprocess
import tempfile
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image

HERE = Path(__file__).parent
TWIN = Image.open(HERE.parent / "images/twins/colour.png").convert("RGB")
RAMP = np.tile(np.linspace(0, 0.58 * 65535, 256).astype(np.uint16)[None, :, None], (64, 1, 3))


def cjxl(source, name, *options):
    subprocess.run(["cjxl", source, HERE / name, *options], check=True)


with tempfile.TemporaryDirectory() as folder:
    png, gif, jpeg = (Path(folder) / name for name in ("in.png", "in.gif", "in.jpg"))

    curve = (np.linspace(0, 1, 64) ** 2.2 * 65535).astype(np.uint16)  # a table has no code point
    profile = imagecodecs.cms_profile(
        "rgb",
        whitepoint=[0.3127, 0.329, 1],
        primaries=[0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1],
        transferfunction=curve,
    )
    TWIN.save(png, icc_profile=profile)
    cjxl(png, "lossy_with_profile.jxl", "--distance=1")

    frame = TWIN.resize((34, 22))
    frame.save(gif, save_all=True, append_images=[frame.rotate(180)], duration=100)
    cjxl(gif, "animated.jxl", "--distance=0")

    exif = Image.Exif()
    exif[274] = 6
    TWIN.rotate(90, expand=True).save(jpeg, exif=exif, quality=90, subsampling=0)
    cjxl(jpeg, "from_jpeg_orient6.jxl")

    ppm = Path(folder) / "in.ppm"
    ppm.write_bytes(b"P6 256 64 65535\n" + RAMP.astype(">u2").tobytes())
    for name, code, letters in [("pq", 16, "PeQ"), ("hlg", 18, "HLG")]:
        cjxl(
            ppm, f"ramp_{name}.jxl", "--distance=0", "-x", f"color_space=RGB_D65_202_Rel_{letters}"
        )
        pillow_heif.encode(
            "RGB;16",
            (256, 64),
            RAMP.tobytes(),
            HERE / f"ramp_{name}.heic",
            quality=-1,
            save_nclx_profile=True,
            color_primaries=9,
            transfer_characteristics=code,
            matrix_coefficients=9,
        )
    cjxl(ppm, "ramp_16_bit.jxl", "--distance=0")
