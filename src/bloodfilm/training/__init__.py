"""Model training. The only package that imports PyTorch."""
