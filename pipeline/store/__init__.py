"""Folders, S3 and the hub behind one interface, and the cache that lives in them."""
