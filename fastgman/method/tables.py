"""A table of named formulas, to which users may add."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

from ..errors import SettingError


class _Named(Protocol):
    @property
    def name(self) -> str: ...


Row = TypeVar("Row", bound=_Named)


class Table(dict[str, Row]):
    def __init__(self, kind: str, rows: Iterable[Row]) -> None:
        super().__init__({row.name: row for row in rows})
        self.kind = kind
        self.built_in = tuple(self)

    def register(self, row: Row, *functions: object) -> None:
        """A name of the user's may be registered again, as when a notebook's cell is rerun."""
        if not isinstance(row.name, str) or not row.name:
            raise SettingError(f"the name of an {self.kind} must be a non-empty string; got {row.name!r}")
        if row.name in self.built_in:
            raise SettingError(f"{row.name!r} is a built-in {self.kind}; choose another name")
        for function in functions:
            if not callable(function):
                raise SettingError(f"the {self.kind} {row.name!r} must be a function; got {type(function).__name__}")
        self[row.name] = row

    def __missing__(self, name: str) -> Row:
        raise SettingError(
            f"the {self.kind} {name!r} is not registered in this process, and a checkpoint holds only its name; "
            f"call fastgman.register_{self.kind}({name!r}, ...) first"
        )
