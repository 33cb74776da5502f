"""Writing to the arrays of an open Zarr store."""
