"""From files and parts to tiles."""

import io
import pickle
import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps
from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

from lmkiln import UsageError
from lmkiln.artifacts.images import ImageTiling
from lmkiln.runtime.multimodal import images
from lmkiln.runtime.multimodal.decoding import decode
from lmkiln.runtime.multimodal.fetching import MAX_BYTES
from lmkiln.runtime.multimodal.images import ImageReader
from lmkiln.runtime.multimodal.tiling import choose_grid, cut_tiles
from tests.support.vision import models
from tests.support.vision.models import data_url, part, picture, saved

TILING = ImageTiling(models.TILE, 1, models.MAX_TILES, thumbnail=True)
ORANGE = (230, 120, 20)

# Multiples of half a tile make the exact ties, in shape and in area.
sides = st.one_of(st.integers(1, 6000), st.integers(1, 24).map(lambda halves: 224 * halves))


@settings(max_examples=1000)
@given(sides, sides, st.sampled_from([(1, 1), (1, 6), (1, 12), (3, 12), (1, 40)]))
@example(672, 896, (1, 12))
@example(1400, 800, (1, 6))
def test_the_grid_is_the_one_that_transformers_chooses(width, height, counts):
    expected = get_optimal_tiled_canvas((height, width), (448, 448), *counts)
    assert choose_grid(width, height, ImageTiling(448, *counts, thumbnail=True)) == expected


@settings(max_examples=40)
@given(st.integers(4, 300), st.integers(4, 300), st.just(24), st.sampled_from([1, 6, 12]))
@example(800, 600, 448, 12)
def test_the_tiles_are_those_of_transformers_to_the_last_bit(width, height, size, most):
    image = picture(width, height)
    processor = models.image_processor(size, max_patches=most, do_rescale=False, do_normalize=False)
    expected = processor([image], return_tensors="pt")["pixel_values"].permute(0, 2, 3, 1)
    assert torch.equal(torch.from_numpy(np.stack(cut_tiles(image, ImageTiling(size, 1, most, True)).tiles)), expected)


def palette_with_a_transparent_entry():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([*ORANGE, 0, 0, 0])
    return saved(image, transparency=1)


def two_frames(format):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in (ORANGE, "blue"))
    return saved(first, format, save_all=True, append_images=[second], quality=100)


FILES = {
    "jpeg": (lambda: saved(Image.new("RGB", (8, 8), ORANGE), "JPEG"), ORANGE),
    "progressive": (lambda: saved(Image.new("RGB", (8, 8), ORANGE), "JPEG", progressive=True), ORANGE),
    "cmyk": (lambda: saved(Image.new("CMYK", (8, 8), (25, 135, 235, 0)), "JPEG"), ORANGE),
    "grey jpeg": (lambda: saved(Image.new("L", (8, 8), 90), "JPEG"), (90, 90, 90)),
    "a camera's several pictures": (lambda: two_frames("MPO"), ORANGE),
    "broken exif": (lambda: saved(Image.new("RGB", (8, 8), ORANGE), "WEBP", exif=b"not a TIFF", quality=100), ORANGE),
    "palette": (lambda: saved(Image.new("RGB", (8, 8), ORANGE).quantize()), ORANGE),
    "palette with transparency": (palette_with_a_transparent_entry, (255, 255, 255)),
    "one bit": (lambda: saved(Image.new("1", (8, 8), 1)), (255, 255, 255)),
    "16-bit grey": (lambda: saved(Image.new("I;16", (8, 8), 90 * 257)), (90, 90, 90)),
    "grey with alpha": (lambda: saved(Image.new("LA", (8, 8), (0, 128))), (127, 127, 127)),
    "transparent black": (lambda: saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))), (255, 255, 255)),
    "a transparent colour": (lambda: saved(Image.new("RGB", (8, 8), ORANGE), transparency=ORANGE), (255, 255, 255)),
    "webp with alpha": (lambda: saved(Image.new("RGBA", (8, 8), (0, 0, 255, 128)), "WEBP"), (127, 127, 255)),
    "animated webp": (lambda: two_frames("WEBP"), ORANGE),
    "animated png": (lambda: two_frames("PNG"), ORANGE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_colour_that_a_person_sees(name):
    make, colour = FILES[name]
    image = decode(make())
    assert image.mode == "RGB"
    assert np.abs(np.asarray(image) - np.array(colour)).max() <= 3


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_a_photograph_is_turned_upright(format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = saved(picture(12, 7), format, exif=exif)
    image = decode(content)
    assert image.size == ((7, 12) if 5 <= orientation <= 8 else (12, 7))
    assert np.array_equal(image, ImageOps.exif_transpose(Image.open(io.BytesIO(content))))


def png_that_claims(width, height):
    content, header = saved(picture(1, 1)), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


REFUSED = {
    "it is empty": lambda: b"",
    "not a PNG, JPEG or WebP": lambda: saved(picture(4, 4), "GIF"),
    "damaged or cut short": lambda: saved(picture(64, 64), "JPEG")[:-900],
    "9000 x 8000 pixels": lambda: png_that_claims(9000, 8000),
    "1 x 40000 pixels": lambda: png_that_claims(1, 40_000),
    "far more than the limit": lambda: png_that_claims(100_000, 100_000),
    "larger than the limit of 20 MiB": lambda: bytes(MAX_BYTES + 1),
    "not valid base64": lambda: "data:image/png;base64,a*b",
    "must begin like": lambda: "data:image/png,abc",
    "must be like": lambda: None,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_bad_image_is_refused_with_its_cause(cause):
    with pytest.raises(UsageError, match=cause):
        ImageReader(TILING).read(part(REFUSED[cause]()))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.data())
def test_a_damaged_file_is_read_or_refused(format, data):
    exif = Image.Exif()
    exif[0x0112] = 6
    content = bytearray(saved(picture(16, 16), format, exif=exif))
    for position, byte in data.draw(st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4)):
        content[position] = byte
    try:
        outcome = decode(bytes(content[: data.draw(st.none() | st.integers(0, len(content)))])).mode
    except UsageError:
        outcome = "refused"
    assert outcome in ("RGB", "refused")


def digests(reader, given):
    return [tile.digest for tile in reader.read(given).tiles]


def test_every_way_to_give_a_picture_gives_the_same_tiles(tmp_path):
    image, reader = picture(70, 50), pickle.loads(pickle.dumps(ImageReader(TILING)))
    content = saved(image)
    (path := tmp_path / "a picture.png").write_bytes(content)
    url = data_url(content)
    header, digits = url.split(",")
    forms = [
        part(path),
        part(content),
        part(saved(image, "WEBP", lossless=True)),
        part(f"DATA:;BASE64,{digits.replace('+', '-').replace('/', '_').rstrip('=')}"),
        part(f"{header},{digits[:76]}\r\n{digits[76:].replace('+', '%2B')}"),
        {"type": "image_url", "image_url": url},
        {"type": "image", "image": image},
        {"type": "image", "url": url},
        {"type": "image", "path": path},
    ]
    expected = digests(reader, part(image))
    assert len(set(expected)) == 7
    assert [digests(reader, form) for form in forms] == [expected] * len(forms)


def test_text_never_names_a_local_file(tmp_path):
    (path := tmp_path / "private.png").write_bytes(saved(picture(8, 8)))
    for text in (str(path), path.as_uri(), f"file://localhost{path}", f"/{path}"):
        for form in (part(text), {"type": "image", "path": text}, {"type": "image", "image": text}):
            with pytest.raises(UsageError, match="must be a data:, http: or https: one"):
                ImageReader(TILING).read(form)


@pytest.mark.parametrize(
    ("cap", "asked", "tiles"),
    [
        (None, {"detail": "high"}, 7),
        (None, {"detail": "low"}, 1),
        (None, {"max_dynamic_patch": 2}, 3),
        (None, {"max_dynamic_patch": 1000}, 7),
        (2, {"max_dynamic_patch": 6}, 3),
        (24, {}, 25),
    ],
)
def test_a_request_can_lower_the_cap_but_not_raise_it(cap, asked, tiles):
    assert (
        len(ImageReader(images.chosen_tiling(TILING, cap, None, 0)).read(part(picture(150, 100), **asked)).tiles)
        == tiles
    )


@pytest.mark.parametrize("asked", [{"detail": "most"}, {"max_dynamic_patch": 0}, {"max_dynamic_patch": "2"}])
def test_a_bad_setting_is_named(asked):
    with pytest.raises(UsageError, match=next(iter(asked))):
        ImageReader(TILING).read(part(picture(8, 8), **asked))


def test_recent_files_are_not_decoded_again(monkeypatch):
    decoded = []
    monkeypatch.setattr(images, "decode", lambda content: decoded.append(content) or decode(content))
    monkeypatch.setattr(images, "_REMEMBERED_FILES", 2)
    reader, files = ImageReader(TILING), [saved(picture(8, 8, seed)) for seed in range(3)]
    for index in (0, 1, 0, 2, 0, 1):
        reader.read(part(files[index]))
    assert list(map(files.index, decoded)) == [0, 1, 2, 1]
