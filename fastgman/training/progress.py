"""The progress bar of `fit`."""

from tqdm import tqdm

from ..method.stats import Stats


class ProgressBar(tqdm):
    def __init__(self, steps: int, total: int, has_lam: bool, shown: bool) -> None:
        super().__init__(total=total, initial=steps, unit="step", disable=not shown or steps >= total)
        self._has_lam = has_lam

    def show(self, steps: int, stats: Stats) -> None:
        lam = f", λ={stats.lam:.3f}" if self._has_lam else ""
        self.set_postfix_str(f"F={stats.aggregate:.3f}{lam}", refresh=False)
        self.update(steps - self.n)
