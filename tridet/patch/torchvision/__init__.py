"""The accelerated parts of torchvision's detectors."""
