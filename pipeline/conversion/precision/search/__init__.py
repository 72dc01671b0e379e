"""Finding how much of a graph can take a precision and keep its tolerance."""
