"""Running every kernel on this machine: to check it against its reference, or to tune it."""
