"""The backbones that tridet's detectors can have."""
