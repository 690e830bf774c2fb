"""Parquet files with a column of encoded images, as Hugging Face stores them."""

import json
import re
from collections.abc import Collection, Iterator
from functools import partial
from io import BytesIO
from typing import Any

from ...errors import DataError
from ..contents import Contents, Item, Opener, RawLabels, Stream, no_images
from ..messages import listed, optional_module, parsing
from ..torch_datasets import IMAGE_KEYS, LABEL_KEYS

_ROWS_AT_ONCE = 128
_SHARD = re.compile(r"(.*)-(\d+)-of-(\d+)[^/]*")
_POINTER = b"version https://git-lfs"


def read(name: str, opener: Opener) -> Contents:
    parquet = optional_module("pyarrow.parquet", "parquet")
    with opener() as file:
        if file.read(len(_POINTER)) == _POINTER:
            raise DataError(f"{name} is only a Git LFS pointer; fetch its contents with `git lfs pull`")
        table = parquet.ParquetFile(file)
        schema, count = table.schema_arrow, table.metadata.num_rows
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    encoded = [field.name for field in schema if _holds_bytes(field.type)]
    if not encoded:
        return no_images(f"none of its columns ({listed(schema.names)}) holds image files as bytes")
    column = _chosen("image", IMAGE_KEYS, encoded, encoded)

    def items() -> Iterator[tuple[str, Item | Exception]]:
        with parsing(name), opener() as file:
            batches = parquet.ParquetFile(file).iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False)
            for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
                data = cell["bytes"] if isinstance(cell, dict) else cell
                missing = DataError("it holds no image's bytes")
                yield f"{name}, row {row}", missing if data is None else partial(BytesIO, data)

    def labels() -> RawLabels | None:
        names = {key: each["names"] for key, each in features.items() if isinstance(each, dict) and "names" in each}
        if (key := _chosen("label", LABEL_KEYS, schema.names, list(names))) is None:
            return None
        with opener() as file:
            return RawLabels(parquet.ParquetFile(file).read([key]).column(0).to_pylist(), names.get(key))

    return Contents(lambda: Stream(items), labels, count)


def check_shards(names: Collection[str]) -> None:
    """Refuse files such as train-00001-of-00004.parquet unless they are all the shards of one split."""
    splits: dict[tuple[str, int], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, names)):
        splits.setdefault((match[1], int(match[3])), set()).add(int(match[2]))
    if len(splits) > 1:
        raise DataError(f"it has several sets of images ({listed([name for name, _ in splits])}); give the path of one")
    for (name, total), numbers in splits.items():
        if len(numbers) < total:
            raise DataError(
                f"only {len(numbers)} of the {total} shards of {name} are there; fetch the others, or rename these"
            )


def _holds_bytes(kind: Any) -> bool:
    from pyarrow import types

    if types.is_struct(kind):
        return any(field.name == "bytes" for field in kind)
    return bool(types.is_binary(kind) or types.is_large_binary(kind))


def _chosen(what: str, usual: tuple[str, ...], columns: list[str], otherwise: list[str]) -> str | None:
    """The column with a usual name, or else the only one of `otherwise`."""
    found = [key for key in usual if key in columns][:1] or otherwise
    if len(found) > 1:
        raise DataError(f"which of its columns ({listed(found)}) is the {what} is not clear; name it '{what}'")
    return found[0] if found else None
