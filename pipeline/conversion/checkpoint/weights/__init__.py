"""Reading weights without running code, and putting them into a module."""
