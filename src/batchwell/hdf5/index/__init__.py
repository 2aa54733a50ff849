"""What a file holds and where: its metadata, read through h5py and remembered."""
