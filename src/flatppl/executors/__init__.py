"""Run a program: with NumPy, at once, or with JAX, compiled. Only `jax_executor` imports JAX."""
