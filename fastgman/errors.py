"""The errors that a user can cause and mend. The command line prints them without a traceback."""


class FastgmanError(Exception):
    """The base of all expected errors."""


class SettingError(FastgmanError, ValueError):
    """A setting or an argument is not allowed."""


class DataError(FastgmanError, ValueError):
    """The images cannot be read, or what they mean is not clear."""


class RunError(FastgmanError, RuntimeError):
    """A run cannot be opened, continued or saved."""
