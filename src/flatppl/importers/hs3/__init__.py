"""HS3 files, with the meaning that the standard and ROOT give them."""
