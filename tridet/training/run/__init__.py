"""A training run's folder, data, starting model and checkpoints."""
