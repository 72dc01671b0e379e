"""From texts, images and recordings to arrays."""
