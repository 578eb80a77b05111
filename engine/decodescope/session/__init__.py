"""A run's records, in memory and in an HDF5 file."""
