"""One module per family of ops. Every kernel must be launched by some workload."""
