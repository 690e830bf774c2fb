"""Which passes of users' discriminators may run side by side. A trace of a copy shows what each call changes."""

from collections.abc import Hashable
from itertools import permutations
from typing import Any
from weakref import WeakSet

import torch
from torch import UntypedStorage

from ...method.penalties import FAKE, MIXED, REAL
from ...models.networks import copy_of
from ...models.spec import RunSpec
from ...utils.devices import seeded
from ...utils.torch_internals import PlainDispatchMode, tensors_in, tensors_written_by
from .probes import discriminator_probes

_BLOCKS = REAL, FAKE, MIXED


class _Footprint(PlainDispatchMode):
    """The storages that one call finds and uses, and those that it makes or writes."""

    def __init__(self, member: int) -> None:
        super().__init__()
        self.member = member
        self.used: set[UntypedStorage] = set()  # which keeps alive any that an earlier call made
        self._made: WeakSet[UntypedStorage] = WeakSet()
        self.changed: WeakSet[UntypedStorage] = WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        made = _storages(result) - given
        self.used.update(storage for storage in given if storage not in self._made)
        self._made.update(made)
        self.changed.update(made | _storages(tensors_written_by(func, args, kwargs or {})))
        return result


def _storages(tree: Any) -> set[UntypedStorage]:
    return {tensor.untyped_storage() for tensor in tensors_in(tree)}


def streams_of_passes(spec: RunSpec, device: torch.device) -> list[list[Hashable]]:
    """The name of a stream for each discriminator and block of images. Passes on one stream keep their order.

    A discriminator that changes its own tensors, as batch norm and spectral norm do, has one stream for all its blocks.
    If one changes what another uses, they all have the same.
    """
    count = spec.config.discriminators
    try:
        clashes = _clashes(spec, device)
    except Exception:  # the modules' own code may raise anything under a trace
        clashes = {(0, 1)}
    if any(one != other for one, other in clashes):
        return [["discriminators" for _ in _BLOCKS] for _ in range(count)]
    return [[(i, REAL if (i, i) in clashes else block) for block in _BLOCKS] for i in range(count)]


def _clashes(spec: RunSpec, device: torch.device) -> set[tuple[int, int]]:
    """The pairs of discriminators of which a call of the first changes what another call, of the second, uses."""
    assert spec.discriminators is not None
    members = copy_of(spec.discriminators, device)  # one copy of all, so that what they share is still shared
    probes = discriminator_probes(spec, device)
    footprints = []
    with seeded(0, device):
        for index in [*range(len(members))] * 3:
            inputs = probes[index].inputs()
            with _Footprint(index) as footprint:
                total = members[index](*inputs).sum()
                torch.autograd.grad(total, inputs[0], allow_unused=True)
            footprints.append(footprint)
    later = footprints[len(members) :]  # a first call may set things up
    return {(one.member, other.member) for one, other in permutations(later, 2) if other.used & set(one.changed)}
