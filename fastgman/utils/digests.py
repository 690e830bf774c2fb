"""Fingerprints of tensors."""

from hashlib import sha256

import torch
from torch import Tensor

_CHUNK_BYTES = 2**24  # so that a memory map is never copied whole


def digest_of(*tensors: Tensor) -> str:
    """SHA-256 of the bytes of CPU tensors, in row-major order."""
    digest = sha256()
    for tensor in map(torch.atleast_1d, tensors):
        for rows in tensor.split(1 + _CHUNK_BYTES * len(tensor) // (1 + tensor.nbytes)):
            digest.update(rows.reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()
