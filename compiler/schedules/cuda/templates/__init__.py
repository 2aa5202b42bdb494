"""The listing of the templates for GPUs."""

from ...template import Template
from .direct import Direct
from .elementwise import Map, Pool, Statistics
from .gemm import Gemm
from .gradient_direct import DirectGradient
from .gradient_gemm import GemmGradient
from .tensor_convolution import TensorConvolution
from .winograd import Winograd

TEMPLATES: list[type[Template]] = [
    Direct,
    Gemm,
    Winograd,
    TensorConvolution,
    GemmGradient,
    DirectGradient,
    Pool,
    Map,
    Statistics,
]
