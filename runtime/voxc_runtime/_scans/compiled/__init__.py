"""Labels a scan with its module's own kernels, on its device. The NumPy code beside this is their reference."""
