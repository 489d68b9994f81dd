"""The public objects: modules, contexts, compiled functions and log densities."""
