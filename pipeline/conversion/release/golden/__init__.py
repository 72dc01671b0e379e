"""The cases with which a release proves itself on another machine."""
