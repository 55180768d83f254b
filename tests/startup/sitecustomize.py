"""Python runs this at the start of every process that the tests start. Most of the suite's time goes into imports."""

import atexit
import gc
import importlib
import os
import sys

# Collections during imports, and the last one at exit, are a fifth of a short process's time.
gc.set_threshold(100_000)
atexit.register(gc.freeze)

if "aiodag.launchers" in sys.orig_argv:
    for name in os.environ.get("TESTS_PRELOAD", "").split():
        importlib.import_module(name)
