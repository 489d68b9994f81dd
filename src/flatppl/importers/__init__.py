"""pyhf and HS3 files become FlatPPL text, which the ordinary compiler reads."""
