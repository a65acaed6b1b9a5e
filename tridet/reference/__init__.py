"""The PyTorch twin of each kernel: what the op computes, and its path on the CPU."""
