"""Labels a scan with the kernels that its module carries, on the module's device. The folder above is their reference."""
