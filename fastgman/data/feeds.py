"""Where a step's real samples come from. Both feeds give the same samples in the same order."""

from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from ..config.settings import Config
from ..distributed.ranks import ALONE, Ranks
from ..method.formulas import as_network_input
from ..ops import Ops
from ..ops.random import is_mirrored, key_of, shuffled_indices
from .samples import Samples

_RESIDENT_SHARE = 0.5  # of a GPU's free memory
_WINDOW_BYTES, _LONGEST_WINDOW = 2**25, 256  # a stream's window: at most these bytes and steps, and one step at least


class Feed:
    """An epoch uses each sample once, on one of the ranks. The labels are always on the device."""

    def __init__(
        self, data: Tensor, config: Config, device: torch.device, ops: Ops, ranks: Ranks, labels: Tensor | None
    ) -> None:
        self.device = device
        self._data, self._config, self._ops, self._ranks = data, config, ops, ranks
        self._labels = None if labels is None else labels.to(device)
        self._key = key_of(config.seed, "order")

    def prepare(self, steps_done: int) -> None:
        """On the host, before each step."""

    def take(self, update: Tensor) -> Tensor:
        """Inside the step: this update's float32 samples [M, ...]."""
        raise NotImplementedError

    def take_labels(self, update: Tensor) -> Tensor | None:
        """The int64 labels [M] of those samples, if the run is conditional."""
        if self._labels is None:
            return None
        return self._ops.gather(self._key, update, self._labels, self._config.images_per_step, self._ranks, False)


def feed_for(data: Samples, config: Config, device: torch.device, ops: Ops, ranks: Ranks = ALONE) -> Feed:
    labels = data.labels.indices if config.conditional and data.labels else None
    if device not in data.resident:
        if device.type == "cuda" and data.host.nbytes > _RESIDENT_SHARE * torch.cuda.mem_get_info(device)[0]:
            return Streamed(data.host, config, device, ops, ranks, labels)
        data.resident[device] = data.host.to(device)
    return Resident(data.resident[device], config, ops, ranks, labels)


class Resident(Feed):
    """The whole set is on the device. On a CPU that may be a memory map."""

    def __init__(
        self, data: Tensor, config: Config, ops: Ops, ranks: Ranks = ALONE, labels: Tensor | None = None
    ) -> None:
        super().__init__(data, config, data.device, ops, ranks, labels)

    def take(self, update: Tensor) -> Tensor:
        config = self._config
        return self._ops.gather(self._key, update, self._data, config.images_per_step, self._ranks, config.mirror)


class Streamed(Feed):
    """The device holds a window of some steps' samples, while a thread gathers the next from the host or the disk."""

    def __init__(
        self,
        data: Tensor,
        config: Config,
        device: torch.device,
        ops: Ops,
        ranks: Ranks = ALONE,
        labels: Tensor | None = None,
    ) -> None:
        super().__init__(data, config, device, ops, ranks, labels)
        step_bytes = config.critic_steps * config.images_per_step * data[0].nbytes
        self._steps = min(max(_WINDOW_BYTES // step_bytes, 1), _LONGEST_WINDOW)
        shape = (self._steps * config.critic_steps, config.images_per_step, *data.shape[1:])
        self._window = torch.zeros(shape, dtype=data.dtype, device=device)
        self._thread, self._loaded = ThreadPoolExecutor(1), -1
        self._coming: dict[int, Future[Tensor]] = {}

    def prepare(self, steps_done: int) -> None:
        if (number := steps_done // self._steps) != self._loaded:
            gathered = self._coming[number].result() if number in self._coming else self._gather(number)
            self._window.copy_(gathered, non_blocking=True)
            self._loaded, self._coming = number, {number + 1: self._thread.submit(self._gather, number + 1)}

    def take(self, update: Tensor) -> Tensor:
        def select() -> Tensor:
            return as_network_input(self._window.index_select(0, (update % len(self._window)).view(1))[0])

        return self._ops.task(select, reads=[self._window, update], writes=[])

    def _gather(self, number: int) -> Tensor:
        length, count = self._window.shape[:2]
        selection = self._key, number * length + torch.arange(length), count, len(self._data), self._ranks
        # NumPy gathers on this thread alone, where torch would start a second team of threads.
        samples = self._data.numpy()[shuffled_indices(*selection).numpy()]
        if self._config.mirror:
            mirrored = is_mirrored(*selection).numpy()
            samples[mirrored] = samples[mirrored][..., ::-1]
        gathered = torch.from_numpy(samples)
        return gathered.pin_memory() if self.device.type == "cuda" else gathered
