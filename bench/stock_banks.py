"""The ways to run N discriminators in stock PyTorch. Each maps images [N, B, C, H, W] to logits [N, B]."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fastgman.models.layers import Family


class Loop(nn.Module):
    def __init__(self, discriminators: Sequence[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(discriminators)

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([member(own) for member, own in zip(self.members, images.unbind(), strict=True)])


Pass = Callable[[nn.Module, Tensor], tuple[Tensor, ...]]  # one discriminator on its images [B, C, H, W]


class Streams(Loop):
    """A loop in which each pass of each discriminator has a stream. Autograd runs its backward pass on that stream."""

    def __init__(self, discriminators: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__(discriminators)
        self._runtime = runtime = torch.get_device_module(device)  # A CPU's streams do nothing.
        self._streams = defaultdict(runtime.Stream)

    def side_by_side(self, passes: Sequence[tuple[Pass, Tensor]]) -> list[tuple[Tensor, ...]]:
        """Each pass's results, stacked to [N, B]. The caller keeps the images alive until the backward passes end."""
        caller, used, results = self._runtime.current_stream(), [], []
        for place, (run, images) in enumerate(passes):
            results.append([])
            for index, (member, own) in enumerate(zip(self.members, images.unbind(), strict=True)):
                used.append(stream := self._streams[place, index])
                stream.wait_stream(caller)
                with self._runtime.stream(stream):
                    results[place].append(run(member, own))
        for stream in used:
            caller.wait_stream(stream)
        return [tuple(map(torch.stack, zip(*members, strict=True))) for members in results]


class _Stacked(nn.Module):
    """Discriminators of one shape, with their weights stacked."""

    def __init__(self, discriminators: Sequence[nn.Module]) -> None:
        super().__init__()
        layers = list(zip(*(member.children() for member in discriminators), strict=True))
        convs = [same for same in layers if isinstance(same[0], nn.Conv2d)]
        (heads,) = (same for same in layers if isinstance(same[0], nn.Linear))
        self.count, self.activation = len(discriminators), layers[1][0]
        self.weights = nn.ParameterList(torch.cat([conv.weight for conv in same]) for same in convs)
        self.biases = nn.ParameterList(torch.cat([conv.bias for conv in same]) for same in convs)
        self.head = nn.Parameter(torch.cat([head.weight for head in heads]))
        self.head_bias = nn.Parameter(torch.stack([head.bias for head in heads]))
        rates = next(([layer.p for layer in same] for same in layers if isinstance(same[0], nn.Dropout)), [0.0])
        self.drops = any(rates)
        self.register_buffer("keep", 1 - torch.tensor(rates).expand(self.count))

    def dropout(self, x: Tensor, keep: Tensor) -> Tensor:
        """nn.Dropout takes one rate, and these need one for each discriminator."""
        return x * ((torch.rand_like(x) < keep) * (1 / keep).to(x.dtype)) if self.drops else x


class Grouped(_Stacked):
    def forward(self, images: Tensor) -> Tensor:
        x = images.transpose(0, 1).flatten(1, 2)
        for weight, bias in zip(self.weights, self.biases, strict=True):
            x = self.activation(nn.functional.conv2d(x, weight, bias, 2, 1, groups=self.count))
            x = self.dropout(x, self.keep.repeat_interleave(len(bias) // self.count).view(-1, 1, 1))
        return torch.einsum("bnf,nf->nb", x.reshape(len(x), self.count, -1), self.head) + self.head_bias


class Vmapped(_Stacked):
    def forward(self, images: Tensor) -> Tensor:
        def one(x: Tensor, convs: list[list[Tensor]], head: Tensor, keep: Tensor) -> Tensor:
            for weight, bias in convs:
                x = self.dropout(self.activation(nn.functional.conv2d(x, weight, bias, 2, 1)), keep)
            return x.flatten(1) @ head

        # Autocast does not reach inside vmap.
        device = images.device.type
        dtype = torch.bfloat16 if torch.is_autocast_enabled(device) else torch.float32
        pairs = zip(self.weights, self.biases, strict=True)
        convs = [[tensor.to(dtype).unflatten(0, (self.count, -1)) for tensor in pair] for pair in pairs]
        with torch.autocast(device, enabled=False):
            logits = torch.vmap(one, randomness="different")(images.to(dtype), convs, self.head.to(dtype), self.keep)
        return logits + self.head_bias


class ByFamily(nn.Module):
    """One stacked module for each shape of discriminator."""

    def __init__(self, kind: type[_Stacked], discriminators: Sequence[nn.Module], families: Sequence[Family]) -> None:
        super().__init__()
        self.rows = [family.rows for family in families]
        self.stacks = nn.ModuleList(kind(discriminators[rows]) for rows in self.rows)

    def forward(self, images: Tensor) -> Tensor:
        if len(self.stacks) == 1:
            return self.stacks[0](images)
        logits = images.new_empty(images.shape[:2], dtype=torch.float32)
        for rows, stack in zip(self.rows, self.stacks, strict=True):
            logits[rows] = stack(images[rows])
        return logits
