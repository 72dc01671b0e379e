"""torchvision's detectors, at fixed sizes and for a whole batch at once."""
