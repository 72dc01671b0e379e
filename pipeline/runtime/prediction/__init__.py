"""From any number of texts, images, recordings or rows to a release's answers for them."""
