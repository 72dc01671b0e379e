"""The backends. Each is one folder, with its dialect, its lint and its builder."""
