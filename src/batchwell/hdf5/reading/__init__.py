"""How the values of one dataset are read: straight from the file where that is safe, or through h5py."""
