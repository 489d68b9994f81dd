"""Fits, profiles, tests, limits and toys."""
