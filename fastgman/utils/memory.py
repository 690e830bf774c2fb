"""How much memory there is."""

import os
import sys


def host_bytes() -> int:
    """The machine's memory. Windows does not tell, but nor does it promise more than it has."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else sys.maxsize
