"""The errors that a user can cause and mend. The command line prints them without a traceback."""


class FastgmanError(Exception):
    """The base of all expected errors."""


class SettingError(FastgmanError, ValueError):
    """A setting or an argument is not allowed."""


class DataError(FastgmanError, ValueError):
    """The images cannot be read, or what they mean is not clear."""


class RunError(FastgmanError, RuntimeError):
    """A run cannot be opened, continued or saved."""


class DivergenceError(RunError):
    """A NaN or an infinity has appeared in a run."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(what, step)
        self.step, self.advice = step, "Try a lower lr, or a penalty."

    def __str__(self) -> str:
        return f"training diverged at step {self.step:,}: NaN or infinity in {self.args[0]}. {self.advice}"
