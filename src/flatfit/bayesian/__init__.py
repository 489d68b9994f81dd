"""Laplace and grid approximations, evidence and posterior draws."""
