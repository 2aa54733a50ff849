"""NumPy's .npy files and files of tokens, read in place."""

from batchwell.arrays.rows import Rows
from batchwell.arrays.tokens import Tokens

__all__ = ["Rows", "Tokens"]
