"""What kernels of several families share: top-k selection, sums, and indexing pyramid levels."""
