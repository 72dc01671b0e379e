"""Boolean masks, and the tensors of unknown size that they select."""
