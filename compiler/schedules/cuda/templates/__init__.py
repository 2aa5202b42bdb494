"""The listing of the templates for GPUs."""

from ...template import Template
from ..layers.attention import BlockAttention
from ..layers.grid_sample import Sampling
from ..layers.matmul import PanelMatMul
from ..layers.rows import Rows
from .direct import Direct
from .elementwise import Map, Pool, Statistics
from .gemm import Gemm
from .gradient_direct import DirectGradient
from .gradient_gemm import GemmGradient
from .runs import MapInRuns, PoolInRuns, StatisticsInRuns
from .slab_direct import Depthwise, Stem
from .tensor_convolution import TensorConvolution
from .tensor_gradient import TensorGradient
from .winograd import Winograd

TEMPLATES: list[type[Template]] = [
    TensorConvolution,
    Direct,
    Gemm,
    Winograd,
    Stem,
    Depthwise,
    GemmGradient,
    DirectGradient,
    TensorGradient,
    Pool,
    Map,
    Statistics,
    PoolInRuns,
    MapInRuns,
    StatisticsInRuns,
    BlockAttention,
    PanelMatMul,
    Rows,
    Sampling,
]
