"""Distributions and the measure algebra. A measure builds programs; it never computes numbers itself."""
