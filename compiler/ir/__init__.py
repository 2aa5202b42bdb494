"""What the compiler works on: graphs, operators, kernels and programs. Nothing here imports TVM."""
