"""Runs a list of convolutions, with all that lies between them, as one node of the autograd graph."""
