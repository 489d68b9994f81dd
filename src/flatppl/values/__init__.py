"""What FlatPPL expressions evaluate to: data, sets and callables, with program nodes for numbers."""
