"""From the syntax tree to an immutable model graph, and from that graph to values."""
