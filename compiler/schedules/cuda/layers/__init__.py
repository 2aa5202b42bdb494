"""The templates of `ir.layers`, written as the statements of one thread. They take any strides."""
