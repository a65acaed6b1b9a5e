"""What the tests and the benchmarks share: seeded inputs, torchvision's side of each stage, and counting.

It is not installed, and it imports neither the tests nor the rest of `bench`.
"""
