"""The zoo of one model, made from the flags or arguments of `convert`."""
