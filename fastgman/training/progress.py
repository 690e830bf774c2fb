"""The progress bar of `fit`."""

from tqdm import tqdm

from .recorder import Recorder


class ProgressBar(tqdm):
    """It counts the steps that the device has finished, which may be fewer than those launched."""

    def __init__(self, steps: int, total: int, has_lam: bool, shown: bool) -> None:
        super().__init__(total=total, initial=steps, unit="step", disable=not shown or steps >= total)
        self._has_lam = has_lam

    def show(self, recorder: Recorder) -> None:
        if self.disable or (stats := recorder.latest) is None:
            return
        parts = [f"F={stats.aggregate:.3f}"]
        if self._has_lam:
            parts.append(f"λ={stats.lam:.3f}")
        if recorder.folder and (score := recorder.folder.latest_score):
            parts.append("{}={:.4g}".format(*score))
        self.set_postfix_str(", ".join(parts), refresh=False)
        self.update(recorder.reviewed - self.n)
