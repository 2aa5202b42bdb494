"""Operators on NumPy arrays and CPU tensors, with PyTorch's names and arguments. Each compiles on first use."""

from . import _convolution
from ._dispatch import define as _define

conv1d = _define("conv1d", _convolution.conv, 1)
conv1d_input = _define("conv1d_input", _convolution.conv_input, 1)
conv1d_weight = _define("conv1d_weight", _convolution.conv_weight, 1)
conv_transpose1d = _define("conv_transpose1d", _convolution.conv_transpose, 1)
conv_transpose1d_input = _define("conv_transpose1d_input", _convolution.conv_transpose_input, 1)
conv_transpose1d_weight = _define("conv_transpose1d_weight", _convolution.conv_transpose_weight, 1)
conv2d = _define("conv2d", _convolution.conv, 2)
conv2d_input = _define("conv2d_input", _convolution.conv_input, 2)
conv2d_weight = _define("conv2d_weight", _convolution.conv_weight, 2)
conv_transpose2d = _define("conv_transpose2d", _convolution.conv_transpose, 2)
conv_transpose2d_input = _define("conv_transpose2d_input", _convolution.conv_transpose_input, 2)
conv_transpose2d_weight = _define("conv_transpose2d_weight", _convolution.conv_transpose_weight, 2)
conv3d = _define("conv3d", _convolution.conv, 3)
conv3d_input = _define("conv3d_input", _convolution.conv_input, 3)
conv3d_weight = _define("conv3d_weight", _convolution.conv_weight, 3)
conv_transpose3d = _define("conv_transpose3d", _convolution.conv_transpose, 3)
conv_transpose3d_input = _define("conv_transpose3d_input", _convolution.conv_transpose_input, 3)
conv_transpose3d_weight = _define("conv_transpose3d_weight", _convolution.conv_transpose_weight, 3)
bias_grad = _define("bias_grad", _convolution.bias_grad)
