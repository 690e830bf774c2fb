"""Two ways to put a map [G, S, H, W, B, C] to torch's grouped convolutions."""

from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_DEPTH = 8  # with fewer images in a block, a row of pixels makes the longer matrix
_LANES = 16


class ConvLayout(NamedTuple):
    """Deep: a 3-D convolution whose last axis is the images, which needs no copy for one group. Otherwise, 2-D."""

    groups: int
    blocks: int
    deep: bool

    @classmethod
    def of(cls, x: Tensor) -> "ConvLayout":
        return cls(x.shape[0], x.shape[1], _suits_depth(x))

    def convolve(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: int, transposed: bool = False
    ) -> Tensor:
        """A map, a weight [G, K, height, width, C] and a bias [G, K] -> a view of the resulting map."""
        offsets = None if bias is None else bias.flatten()
        y = torch.convolution(
            self._folded(x), self._filters(weight), offsets, *self._geometry(stride, padding, transposed)
        )
        if self.deep:
            return y.unflatten(1, (self.groups, -1)).permute(1, 0, 3, 4, 5, 2)
        return y.view(self.blocks, -1, self.groups, y.shape[1] // self.groups, *y.shape[2:]).permute(2, 0, 4, 5, 1, 3)

    def weight_gradient(self, hi_res: Tensor, lo_res: Tensor) -> Tensor:
        """[G, K, 4, 4, C]."""
        batch, channels = hi_res.shape[4:]
        if self.deep and self.groups == 1 and batch % 2 == 0 and channels % _LANES == 0:
            # Odd and even images as two groups, which costs no copy. Threads then share no scratch memory; where cores
            # share no cache either, that saves a third of the time.
            halves = (x[0].unflatten(3, (-1, 2)).movedim(4, 0) for x in (hi_res, lo_res))
            return torch.add(*self._replace(groups=2).weight_gradient(*halves).split(1))
        weight = hi_res.new_empty(self.groups, lo_res.shape[-1], 4, 4, hi_res.shape[-1])  # only its layout is read
        operands = self._folded(lo_res), self._folded(hi_res), self._filters(weight)
        geometry, only_the_weight = self._geometry(2, 1, False), [False, True, False]
        _, filters, _ = torch.ops.aten.convolution_backward.default(*operands, None, *geometry, only_the_weight)
        return filters.movedim(1, -1).view(weight.shape)

    def _folded(self, x: Tensor) -> Tensor:
        """[S, G·C, H, W, B] or [S·B, G·C, H, W], with the channels last in memory."""
        if self.deep:
            return x.permute(1, 2, 3, 4, 0, 5).contiguous().flatten(4).permute(0, 4, 1, 2, 3)
        return (
            x.permute(1, 4, 2, 3, 0, 5)
            .contiguous()
            .view(-1, *x.shape[2:4], self.groups * x.shape[5])
            .permute(0, 3, 1, 2)
        )

    def _filters(self, weight: Tensor) -> Tensor:
        filters = weight.flatten(0, 1)
        return (filters.unsqueeze(3) if self.deep else filters).movedim(-1, 1)

    def _geometry(
        self, stride: int, padding: int, transposed: bool
    ) -> tuple[list[int], list[int], list[int], bool, list[int], int]:
        axes = 3 if self.deep else 2
        return [stride, stride, 1][:axes], [padding, padding, 0][:axes], [1] * axes, transposed, [0] * axes, self.groups


def _suits_depth(x: Tensor) -> bool:
    """oneDNN does the transpose 1.4 times and the weight gradient twice as fast that way."""
    # In float32, torch keeps a lone block of a lone group from oneDNN.
    on_onednn = x.dtype == torch.bfloat16 or (x.dtype == torch.float32 and x.shape[0] * x.shape[1] > 1)
    return x.device.type == "cpu" and on_onednn and x.shape[4] >= _LEAST_DEPTH and torch.backends.mkldnn.is_available()
