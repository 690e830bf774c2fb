"""Folders and zips of images, as people really save them."""

import io
import shutil
import struct
import zipfile

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image, PngImagePlugin

from fastgman import DataError, SettingError, load_images
from fastgman.data import item_reader, listings
from fastgman.data.images import Reading
from fastgman.data.samples import load_samples
from tests.support.common import noise_images

COLOUR = noise_images(1, 3, 16)[0].permute(1, 2, 0).numpy()
GREY = COLOUR[..., 0]


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(path, **options)


def loaded(source, **options):
    return load_images(source, **options).permute(0, 2, 3, 1).numpy()


def grey_palette():
    image = Image.fromarray(255 - GREY)
    image.putpalette(np.repeat(np.arange(255, -1, -1, dtype=np.uint8), 3).tobytes())
    return image


GREY_FORMS = {
    "a.png": GREY,
    "b.png": grey_palette(),
    "c.png": GREY.astype(np.uint16) * 257,
    "d.tif": Image.frombytes("I;16B", (16, 16), (GREY.astype(np.uint16) * 257).astype(">u2").tobytes()),
    "e.pgm": GREY.astype(np.int32) * 257,
    "f.tiff": (GREY / 255).astype(np.float32),
    "g.png": np.dstack([GREY, np.full_like(GREY, 255)]),
    "h.gif": GREY,
    "i.tif": GREY.astype(np.int32),
}


def test_every_grey_form_gives_the_same_single_channel(tmp_path):
    for name, image in GREY_FORMS.items():
        save(tmp_path / name, image)
    assert np.array_equal(loaded(tmp_path), np.broadcast_to(GREY[..., None], (len(GREY_FORMS), 16, 16, 1)))


def test_mixed_forms_give_the_same_images_as_clean_copies(tmp_path):
    palette = Image.fromarray(np.arange(256, dtype=np.uint8).reshape(16, 16))
    palette.putpalette(COLOUR.tobytes())
    forms = {
        "1.BMP": COLOUR,
        "2.png": palette,
        "3.tif": Image.fromarray(COLOUR).convert("CMYK"),
        "4.png": np.dstack([COLOUR, np.full_like(GREY, 255)]),
        "5.png": GREY.astype(np.uint16) * 257,
    }
    for name, image in forms.items():
        save(tmp_path / name, image)
    assert np.array_equal(loaded(tmp_path), [COLOUR] * 4 + [np.dstack([GREY] * 3)])


def test_what_is_transparent_is_white_unless_alpha_is_kept(tmp_path):
    alpha = np.resize(np.array([0, 255], np.uint8), (16, 16))
    save(tmp_path / "a.png", np.dstack([COLOUR, alpha]))
    save(tmp_path / "b.png", np.where(alpha, 257 * 200, 7).astype(np.uint16), transparency=7)
    save(tmp_path / "c.png", Image.fromarray(alpha // 255).convert("P"), transparency=0)
    assert np.array_equal(
        loaded(tmp_path), [np.where(alpha[..., None], x, 255) for x in (COLOUR, COLOUR * 0 + 200, COLOUR * 0 + 1)]
    )
    assert np.array_equal(loaded(tmp_path, channels=4)[0], np.dstack([COLOUR, alpha]))


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_exif_rotation_is_obeyed(tmp_path, suffix):
    upright = noise_images(1, 3, 24)[0, :, :16].permute(1, 2, 0).numpy()
    for orientation, stored in {
        1: upright,
        2: upright[:, ::-1],
        3: np.rot90(upright, 2),
        6: np.rot90(upright),
        8: np.rot90(upright, -1),
    }.items():
        exif = Image.Exif()
        exif[0x0112] = orientation
        save(tmp_path / f"{orientation}.{suffix}", stored, exif=exif, lossless=True)
    assert np.array_equal(loaded(tmp_path), [upright[:, 4:20]] * 5)


def test_a_tree_and_its_archives_load_in_sorted_order_past_stray_files(tmp_path):
    tree, names = tmp_path / "mes photos", ["A.PNG", "a b/1.png", "a b/2.Png", "z.png", "été/1.png"]
    for shade, name in reversed(list(enumerate(names))):
        save(tree / name, np.full((16, 16), 50 * shade, np.uint8))
    for stray in (".DS_Store", "._z.png", "__MACOSX/z.png", ".ipynb_checkpoints/z.png", "list.txt", "Thumbs.db"):
        (tree / stray).parent.mkdir(exist_ok=True)
        (tree / stray).write_bytes(b"junk")
    archive = shutil.make_archive(str(tmp_path / "photos"), "zip", tmp_path, "mes photos")
    tars = [shutil.make_archive(str(tmp_path / "photos"), kind, tree) for kind in ("tar", "gztar", "bztar", "xztar")]
    (tree / "été" / "loop").symlink_to(tree)
    for source in (tree, archive, *tars):
        assert loaded(source)[:, 0, 0, 0].tolist() == [0, 50, 100, 150, 200]


def test_files_and_arrays_are_fitted_alike(tmp_path):
    for shape in ((2, 28, 28), (2, 218, 178, 3)):
        array = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
        for index, image in enumerate(array):
            save(tmp_path / str(len(shape)) / f"{index}.png", image)
        assert torch.equal(load_images(tmp_path / str(len(shape))), load_images(array))


def test_one_small_image_does_not_shrink_the_set(tmp_path):
    for index, side in enumerate((8, 100, 300)):
        save(tmp_path / f"{index}.jpg", Image.new("RGB", (side, side + 9)))
    assert load_images(tmp_path).shape == (3, 3, 64, 64)


def test_a_rectangle_is_cut_from_the_centre(tmp_path):
    tall = noise_images(1, 3, 48)[0, :, :, :32].permute(1, 2, 0).numpy()
    save(tmp_path / "a.png", tall)
    assert np.array_equal(loaded(tmp_path, size=(16, 32))[0], tall[16:32])
    assert np.array_equal(loaded(tmp_path, size=(48, 16))[0], tall[:, 8:24])
    assert np.array_equal(loaded(tmp_path, size=(24, 16))[0], Image.fromarray(tall).resize((16, 24)))
    assert load_samples(Reading(tmp_path), (3, 10, 20), any_numbers=True).shape == (1, 3, 10, 20)
    for size in (20, 8, 520, (32, 30), (16, 16, 16)):
        with pytest.raises(SettingError, match="size must be a multiple of 8"):
            load_images(tmp_path, size)


def test_large_and_small_images_keep_their_order_with_little_room_to_keep_them(tmp_path, monkeypatch):
    monkeypatch.setattr(item_reader, "_MOST_KEPT_BYTES", 1000)
    for index in range(20):
        save(tmp_path / f"{index:02}.png", Image.new("L", (100, 100) if index % 3 else (16, 16), 10 * index))
    assert loaded(tmp_path)[:, 0, 0, 0].tolist() == list(range(0, 200, 10))


BANDS = np.dstack([COLOUR, GREY.T])
TIFFS = {
    "lzw": (COLOUR, {"compression": "lzw", "predictor": True}, COLOUR),
    "planes": (COLOUR.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, COLOUR),
    "tiles": (COLOUR, {"tile": (16, 16), "bigtiff": True, "compression": "zstd"}, COLOUR),
    "deep": (COLOUR.astype(">u2") * 257, {}, COLOUR),
    "float": (COLOUR / 127.5 - 1, {"photometric": "rgb"}, COLOUR),
    "bands": (COLOUR, {"photometric": "minisblack", "planarconfig": "contig"}, COLOUR),
    "negative": ((255 - GREY).astype("u2") * 257, {"photometric": "miniswhite"}, GREY[..., None]),
    "infrared": (BANDS, {"extrasamples": ["unspecified"]}, COLOUR),
}


@pytest.mark.parametrize(("stored", "options", "wanted"), TIFFS.values(), ids=TIFFS)
def test_a_tiff_in_any_form_after_its_thumbnail(tmp_path, stored, options, wanted):
    with tifffile.TiffWriter(tmp_path / "a.tif", bigtiff=options.get("bigtiff", False)) as file:
        file.write(COLOUR[:4, :4], subfiletype=1)
        file.write(stored, **{key: value for key, value in options.items() if key != "bigtiff"})
    assert np.array_equal(loaded(tmp_path)[0], wanted)


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "L"])
def test_a_jpeg_tiff_has_the_pixels_that_pillow_sees(tmp_path, mode):
    save(tmp_path / "a.tif", Image.fromarray(COLOUR).convert(mode), compression="jpeg")
    with Image.open(tmp_path / "a.tif") as image:
        assert np.array_equal(loaded(tmp_path, channels=3)[0], image.convert("RGB"))


def test_alpha_is_resized_without_a_fringe_and_another_fourth_band_on_its_own(tmp_path):
    sprite = np.zeros((24, 24, 4), np.uint8)
    sprite[5:19, 5:19] = (200, 100, 50, 255)
    save(tmp_path / "sprite.png", sprite)
    for source in (tmp_path / "sprite.png", sprite[None], [Image.fromarray(sprite)]):
        pixels = loaded(source, channels=4)[0].astype(int)
        edge = pixels[(pixels[..., 3] > 60) & (pixels[..., 3] < 240), :3]
        assert (edge - (200, 100, 50)).min() >= -4  # at a quarter of full opacity, 8 bits leave steps of 4
    tifffile.imwrite(tmp_path / "infrared.tif", BANDS, extrasamples=["unspecified"])
    each_band = np.concatenate([loaded(BANDS[None, ..., band], size=24) for band in range(4)], axis=3)
    for source in (tmp_path / "infrared.tif", BANDS[None]):
        assert np.array_equal(loaded(source, size=24, channels=4), each_band)


def test_odd_metadata_does_not_stop_a_picture(tmp_path):
    text = PngImagePlugin.PngInfo()
    text.add_text("history", "a" * 2**21, zip=True)
    text.add_itxt("XML:com.adobe.xmp", "b" * 2**21, "en", zip=True)
    save(tmp_path / "long.png", COLOUR, pnginfo=text, icc_profile=bytes(2**21))
    save(tmp_path / "junk.png", COLOUR, exif=b"Exif\0\0 not a directory of tags")
    # The resolution is text here, where a fraction belongs.
    tags = struct.pack("<H HHII HHI4s I", 2, 0x0112, 3, 1, 3, 0x011B, 2, 4, b"300", 0)
    save(tmp_path / "turned.png", np.rot90(COLOUR, 2), exif=b"Exif\0\0II*\0" + struct.pack("<I", 8) + tags)
    assert np.array_equal(loaded(tmp_path), [COLOUR] * 3)


def encoded(kind, **options):
    file = io.BytesIO()
    Image.fromarray(np.tile(COLOUR, (4, 4, 1))).save(file, kind, **options)
    return file.getvalue()


def stack_with_one_listed_page(**options):
    file = io.BytesIO()
    tifffile.imwrite(file, np.stack([GREY] * 5), truncate=True, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("b.jpg", encoded("JPEG")[:-300], "truncated"),
        ("b.png", encoded("PNG")[:-300], "(?i:truncated)"),
        ("b.png", encoded("PNG")[:-18] + b"\0\0" + encoded("PNG")[-16:], "checksum"),
        ("b.jpg", b"", "damaged"),
        ("b.tif", encoded("TIFF", save_all=True, append_images=[Image.fromarray(GREY)]), "a stack of pages"),
        ("b.tif", stack_with_one_listed_page(), "a stack of pages"),
        ("b.tif", stack_with_one_listed_page(imagej=True), "a stack of pages"),
        ("b.tif", encoded("TIFF")[:-300], "(?i:read|corrupt)"),
        ("b.HEIC", b"\0\0\0\x18ftypheic", "no format that Pillow knows"),
        ("b.pgm", b"P5 9000 9000 255 ", "9000×9000 pixels, and the limit is 80,000,000"),
    ],
    ids=range(10),
)
def test_a_bad_file_stops_the_load_by_name_unless_it_is_skipped(tmp_path, name, contents, cause):
    save(tmp_path / "a.png", GREY)
    save(tmp_path / "c.png", GREY[::-1])
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(DataError, match=f"{name}: .*{cause}.*skip_bad"):
        load_images(tmp_path)
    with pytest.warns(UserWarning, match=f"skipped 1 bad images: {name}"):
        assert np.array_equal(loaded(tmp_path, skip_bad=True), np.stack([GREY, GREY[::-1]])[..., None])


def test_a_bad_zip_is_refused(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "big.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.png", bytes(5000))
    monkeypatch.setattr(listings, "LARGEST_PACKED_IMAGE", 4999)
    with pytest.raises(DataError, match=r"a\.png: it unpacks to 5,000 bytes"):
        load_images(tmp_path / "big.zip")
    with pytest.raises(DataError, match="no images that can be read"):
        load_images(tmp_path / "big.zip", skip_bad=True)
    (tmp_path / "cut.zip").write_bytes((tmp_path / "big.zip").read_bytes()[:-30])
    with pytest.raises(DataError, match=r"cut\.zip cannot be read"):
        load_images(tmp_path / "cut.zip")
