"""Compiled code reaches a Final name without a lookup, and a request reads the clock a dozen times."""

import time
from collections.abc import Callable
from typing import Final

perf_counter: Final[Callable[[], float]] = time.perf_counter
