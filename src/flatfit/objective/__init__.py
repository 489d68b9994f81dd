"""What the solver climbs: a log density with its gradient and curvature, over a box of coordinates."""
