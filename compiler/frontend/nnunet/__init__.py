"""A trained nnU-Net folder, read without PyTorch."""
