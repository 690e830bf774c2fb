"""One set of labelled images in each container, as people's own tools write it."""

import tarfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

Images = np.ndarray  # uint8 [n, H, W, C]


def _png(image: np.ndarray) -> bytes:
    file = BytesIO()
    Image.fromarray(image.squeeze()).save(file, "PNG", compress_level=1)
    return file.getvalue()


def _folder(path: Path, images: Images, labels: np.ndarray) -> Path:
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        (path / str(label)).mkdir(parents=True, exist_ok=True)
        (path / str(label) / f"{index}.png").write_bytes(_png(image))
    return path


def _tar(path: Path, images: Images, labels: np.ndarray) -> Path:
    with tarfile.open(path.with_suffix(".tar"), "w") as archive:
        archive.add(_folder(path, images, labels), "images")
    return path.with_suffix(".tar")


def _parquet(path: Path, images: Images, labels: np.ndarray) -> Path:
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    cells = [{"bytes": _png(image), "path": f"{index}.png"} for index, image in enumerate(images)]
    parquet.write_table(arrow.table({"image": cells, "label": labels}), path.with_suffix(".parquet"))
    return path.with_suffix(".parquet")


def _hdf5(path: Path, images: Images, labels: np.ndarray) -> Path:
    with pytest.importorskip("h5py").File(path.with_suffix(".h5"), "w") as file:
        file["images"], file["labels"] = images, labels
    return path.with_suffix(".h5")


def _csv(path: Path, images: Images, labels: np.ndarray) -> Path:
    """A row of grey pixels for each image, as in Kaggle's MNIST."""
    pixels = images[..., 0].reshape(len(images), -1)
    header = ",".join(["label", *(f"pixel{index}" for index in range(pixels.shape[1]))])
    np.savetxt(path.with_suffix(".csv"), np.column_stack([labels, pixels]), "%d", ",", header=header, comments="")
    return path.with_suffix(".csv")


def npz(path: Path, images: Images, labels: np.ndarray) -> Path:
    np.savez(path.with_suffix(".npz"), images=images, labels=labels)
    return path.with_suffix(".npz")


CONTAINERS: dict[str, Callable[[Path, Images, np.ndarray], Path]] = {
    "a folder of PNGs": _folder,
    "tar": _tar,
    "parquet": _parquet,
    "HDF5": _hdf5,
    "CSV": _csv,
}
