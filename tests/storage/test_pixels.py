import io
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from splatlabel.storage.errors import BadInput
from splatlabel.storage.sources.captures import StoredSensors

IMAGE = SimpleNamespace(path="a.jpg", width=61, height=37)


def encoded(mode="RGB", form="JPEG", **options):
    noise, file = np.random.default_rng(0).integers(256, size=(37, 61, 3), dtype=np.uint8), io.BytesIO()
    PIL.Image.fromarray(noise).convert(mode).save(file, form, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(subsampling=subsampling) for subsampling in range(3)),
        encoded(progressive=True),
        encoded("L"),
        encoded("CMYK"),
        encoded(form="PNG"),
        encoded().replace(b"\xff\xda", b"\0\0\xff\xda", 1),  # stray bytes, as some cameras write them
    ],
    ids=len,
)
def test_pixels_are_those_that_pillow_reads(data):
    pixels = StoredSensors(None, 4).decode_image(IMAGE, data)
    assert np.array_equal(pixels, PIL.Image.open(io.BytesIO(data)).convert("RGB"))


@pytest.mark.parametrize("length", [0, 1, 2, 100, 1000, -20])
def test_a_jpeg_that_is_cut_short_is_refused(length):
    with pytest.raises(BadInput, match=r"a\.jpg"):
        StoredSensors(None, 4).decode_image(IMAGE, encoded()[:length])
