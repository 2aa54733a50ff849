"""Images from class folders and list files, and the decoder behind them."""

from batchwell.images.decoding import decode
from batchwell.images.folder import Folder
from batchwell.images.listed import List
from batchwell.images.pairs import Pairs

__all__ = ["Folder", "List", "Pairs", "decode"]
