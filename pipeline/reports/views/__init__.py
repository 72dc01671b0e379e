"""A run as people see it: in a terminal and on a page."""
