"""The types of NumPy that every supported torch has too, by the same name."""

import numpy as np

TORCH_DTYPES = frozenset(map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "f2", "f4", "f8", "c8", "c16"]))
