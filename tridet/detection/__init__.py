"""What detectors do around their convolutions, as functions on padded tensors."""
