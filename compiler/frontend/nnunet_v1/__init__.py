"""A trained folder of the first version of nnU-Net, read without PyTorch."""
