"""The steps of a conversion: files in, files out. Heavy libraries are imported only when one runs."""
