"""How close a variant is to the reference, and whether that is close enough."""
