"""Whether a user's generator could ever make the values that the data hold."""

import warnings

import torch
from torch import Tensor

from ...method.formulas import as_network_input
from ...utils.devices import seeded
from .probes import Probe, weights_behind

_SLACK = 0.1  # of the data's range, which the generator may miss at either end
_SAMPLES_READ, _WEIGHTS_TRIED = 1024, 8
_GAIN = 100  # times the data's largest magnitude, or 1


def warn_of_unreachable_values(probe: Probe, data: Tensor) -> None:
    extremes = torch.stack(data[:: max(len(data) // _SAMPLES_READ, 1)].aminmax())
    low, high = as_network_input(extremes).tolist()
    slack = _SLACK * (high - low)
    try:
        with seeded(0, probe.device):
            least, most = _reach(probe, low + slack, high - slack)
    except Exception:  # the module's own code may refuse huge weights, as torch.distributions does
        return
    if least > low + slack or most < high - slack:
        pixels = data.dtype == torch.uint8
        remedy = (
            "pixels are scaled to [-1, 1], so end it in Tanh"
            if pixels
            else "rescale the data, or change its last layer"
        )
        warnings.warn(
            f"the generator's values stay within [{least:.3g}, {most:.3g}] whatever its weights, and the data's span "
            f"[{low:.3g}, {high:.3g}]; {remedy}",
            RuntimeWarning,
            stacklevel=2,
        )


def _reach(probe: Probe, low: float, high: float) -> tuple[float, float]:
    """The extremes of the output, while each of the last weights in turn is huge. It stops once they span the range."""
    generator, gain = probe.copy(), _GAIN * max(abs(low), abs(high), 1)
    samples = generator(*probe.inputs())
    own = set(generator.parameters())
    weights = [weight for weight in weights_behind(samples) if weight in own]
    least, most = samples.detach().min().item(), samples.detach().max().item()
    with torch.no_grad():
        for weight in weights[:_WEIGHTS_TRIED]:
            if least <= low and most >= high:
                break
            before = weight.clone()
            huge = gain * torch.empty_like(weight).cauchy_()  # heavy tails also find the ends of a normalised output
            for values in (huge, -huge):
                weight.copy_(values)
                samples = generator(*probe.inputs()).nan_to_num(least)
                least, most = min(least, samples.min().item()), max(most, samples.max().item())
            weight.copy_(before)
    return least, most
