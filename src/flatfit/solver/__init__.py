"""The one Newton solver, the search for starts, and the diagnosis of where it ends."""
