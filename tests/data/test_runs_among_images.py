"""A run's own pictures are never data, and it hides no others."""

import shutil

import pytest
import torch
from PIL import Image

from fastgman import DataError, load_images
from fastgman.cli import main
from tests.support.common import noise_images, small_trainer

IMAGES = noise_images(3, 1, 16)


@pytest.mark.parametrize("place", ["run", ".", "cats"])
def test_a_run_saved_among_its_images_hides_only_what_it_wrote(tmp_path, place):
    photos = tmp_path / "photos"
    for name, image in zip(("cats/0.png", "dogs/samples.png", "samples.jpg.png"), IMAGES, strict=True):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0].numpy()).save(photos / name)
    run = photos / place
    small_trainer(run, data=photos).fit(1)
    for out in ([], ["--out", f"{run}/more/"], ["--out", f"{run}/grid.png"], ["--out", f"{run}/many.npy"]):
        assert main(["sample", str(run), "--count", "5", *out]) == 0
    assert small_trainer(run, data=photos).steps == 1
    assert len(load_images(run / "more")) == 5
    assert torch.equal(load_images(shutil.make_archive(str(tmp_path / "all"), "zip", photos)), IMAGES)
    (run / "checkpoint.safetensors").unlink()
    assert torch.equal(load_images(photos), IMAGES)
    for folder in [run / "samples"] + [run] * (place == "run"):
        with pytest.raises(DataError, match="holds no images"):
            load_images(folder)
