"""The accelerated parts of Ultralytics' models."""
