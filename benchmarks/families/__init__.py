"""Small, randomly weighted models, one for each popular family of timm, transformers and torchvision."""
