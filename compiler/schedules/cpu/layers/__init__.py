"""The templates of `ir.layers`, written as loops. They take any strides."""
