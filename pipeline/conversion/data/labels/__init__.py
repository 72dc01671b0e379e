"""The labelled set, on which a model is scored."""
