"""Drawing a training batch from decoded images."""
