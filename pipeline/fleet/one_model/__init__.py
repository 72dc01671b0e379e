"""`convert`: one model, with no zoo file."""
