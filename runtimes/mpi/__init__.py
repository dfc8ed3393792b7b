"""MPI commands and MPI functions."""
