"""Labels that are not in their samples' own rows: class folders, and files beside the data."""
