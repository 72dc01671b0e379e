"""Running a zoo on Ray."""
