"""Integrates hidden draws out of a density: by Laplace's method on their sparse curvature, or by quadrature."""
