"""The scheduled settings of a run, as tensors that each step brings up to date."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..config.schedules import Points
from ..ops import Ops


class DeviceSchedule:
    def __init__(self, schedule: Mapping[str, Points], like: Tensor, ops: Ops) -> None:
        self._ops = ops
        self.values = {name: like.new_tensor(points[0][1]) for name, points in schedule.items()}
        self._points = {}
        for name, points in schedule.items():
            last_step, last_value = points[-1]
            steps, values = zip(*points, (last_step + 1, last_value), strict=True)  # so that one point is a line too
            self._points[name] = torch.tensor(steps, device=like.device), like.new_tensor(values)

    def update(self, steps_done: Tensor) -> None:
        for name, value in self.values.items():
            self._ops.interpolate(*self._points[name], steps_done, value)
