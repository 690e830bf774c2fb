"""Printing to a stream whose encoding lacks some of the text, as a Windows pipe's does."""

import codecs
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_SPELLED = {"λ": "lambda", "ε": "epsilon", "α": "alpha", "≥": ">=", "≤": "<=", "×": "x", "·": "*", "±": "+/-", "µ": "u"}
_HANDLER = "fastgman.spell"


def _spell(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    missing = error.object[error.start : error.end]
    return "".join(_SPELLED.get(letter) or ascii(letter)[1:-1] for letter in missing), error.end


@contextmanager
def forgiving_console() -> Iterator[None]:
    """Spell out or escape what stdout and stderr cannot encode, such as λ or the bytes of a path that is not UTF-8."""
    codecs.register_error(_HANDLER, _spell)
    with ExitStack() as undo:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                undo.callback(stream.reconfigure, errors=stream.errors)
                stream.reconfigure(errors=_HANDLER)
        yield
