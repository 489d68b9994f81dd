"""Sparse symmetric matrices in batches: the curvature of hidden draws, or of very many parameters."""
