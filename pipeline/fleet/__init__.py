"""One pass over a zoo: expand, plan, run and record."""
