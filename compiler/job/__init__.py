"""The kernels that take a scan to the network and its scores back to labels. `voxc_runtime._scans` launches them."""
