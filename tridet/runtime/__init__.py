"""What lies between tridet and the machine: devices, CUDA graphs, ranks, files and settings."""
