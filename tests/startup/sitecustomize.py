"""Runs first in each interpreter that a test starts, and spares it most of the garbage collector's work.

The collector visits the objects of torch and the frameworks many times while they are imported, and again at
the exit. That is much of a short script's time. `support.ORDINARY_PATH` leaves this file out.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)  # registered first, so it runs after every other exit handler
