"""A detector's weights in files: checkpoints, and torchvision's models."""
