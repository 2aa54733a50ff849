"""What users call: `Rows`, `Keyed`, and the stand-ins for h5py's objects."""
