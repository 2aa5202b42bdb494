"""Operators on NumPy arrays and PyTorch's tensors, with PyTorch's names and arguments. Each compiles on first use."""

from ..frontend.definitions import convolution as _convolution
from ..frontend.definitions import layers as _layers
from ..frontend.definitions import pooling as _pooling
from ._dispatch import define as _define
from ._dispatch import output_shape as output_shape

conv1d = _define("conv1d", _convolution.conv, 1)
conv2d = _define("conv2d", _convolution.conv, 2)
conv3d = _define("conv3d", _convolution.conv, 3)
conv1d_input = _define("conv1d_input", _convolution.conv_input, 1)
conv2d_input = _define("conv2d_input", _convolution.conv_input, 2)
conv3d_input = _define("conv3d_input", _convolution.conv_input, 3)
conv1d_weight = _define("conv1d_weight", _convolution.conv_weight, 1)
conv2d_weight = _define("conv2d_weight", _convolution.conv_weight, 2)
conv3d_weight = _define("conv3d_weight", _convolution.conv_weight, 3)

conv_transpose1d = _define("conv_transpose1d", _convolution.conv_transpose, 1)
conv_transpose2d = _define("conv_transpose2d", _convolution.conv_transpose, 2)
conv_transpose3d = _define("conv_transpose3d", _convolution.conv_transpose, 3)
conv_transpose1d_input = _define("conv_transpose1d_input", _convolution.conv_transpose_input, 1)
conv_transpose2d_input = _define("conv_transpose2d_input", _convolution.conv_transpose_input, 2)
conv_transpose3d_input = _define("conv_transpose3d_input", _convolution.conv_transpose_input, 3)
conv_transpose1d_weight = _define("conv_transpose1d_weight", _convolution.conv_transpose_weight, 1)
conv_transpose2d_weight = _define("conv_transpose2d_weight", _convolution.conv_transpose_weight, 2)
conv_transpose3d_weight = _define("conv_transpose3d_weight", _convolution.conv_transpose_weight, 3)

max_pool1d = _define("max_pool1d", _pooling.max_pool, 1)
max_pool2d = _define("max_pool2d", _pooling.max_pool, 2)
max_pool3d = _define("max_pool3d", _pooling.max_pool, 3)
max_pool1d_backward = _define("max_pool1d_backward", _pooling.max_pool_backward, 1)
max_pool2d_backward = _define("max_pool2d_backward", _pooling.max_pool_backward, 2)
max_pool3d_backward = _define("max_pool3d_backward", _pooling.max_pool_backward, 3)

avg_pool1d = _define("avg_pool1d", _pooling.avg_pool, 1)
avg_pool2d = _define("avg_pool2d", _pooling.avg_pool, 2)
avg_pool3d = _define("avg_pool3d", _pooling.avg_pool, 3)
avg_pool1d_backward = _define("avg_pool1d_backward", _pooling.avg_pool_backward, 1)
avg_pool2d_backward = _define("avg_pool2d_backward", _pooling.avg_pool_backward, 2)
avg_pool3d_backward = _define("avg_pool3d_backward", _pooling.avg_pool_backward, 3)

adaptive_avg_pool1d = _define("adaptive_avg_pool1d", _pooling.adaptive_avg_pool, 1)
adaptive_avg_pool2d = _define("adaptive_avg_pool2d", _pooling.adaptive_avg_pool, 2)
adaptive_avg_pool3d = _define("adaptive_avg_pool3d", _pooling.adaptive_avg_pool, 3)
adaptive_avg_pool1d_backward = _define("adaptive_avg_pool1d_backward", _pooling.adaptive_avg_pool_backward, 1)
adaptive_avg_pool2d_backward = _define("adaptive_avg_pool2d_backward", _pooling.adaptive_avg_pool_backward, 2)
adaptive_avg_pool3d_backward = _define("adaptive_avg_pool3d_backward", _pooling.adaptive_avg_pool_backward, 3)

bias_grad = _define("bias_grad", _convolution.bias_grad)
vol2col = _define("vol2col", _pooling.vol2col, 3)
col2vol = _define("col2vol", _pooling.col2vol, 3)

linear = _define("linear", _layers.linear)
batch_norm = _define("batch_norm", _layers.batch_norm)
instance_norm = _define("instance_norm", _layers.instance_norm)
group_norm = _define("group_norm", _layers.group_norm)
relu = _define("relu", _layers.relu)
leaky_relu = _define("leaky_relu", _layers.leaky_relu)
sigmoid = _define("sigmoid", _layers.sigmoid)
tanh = _define("tanh", _layers.tanh)
concat = _define("concat", _layers.concat)
