"""The listing of the templates for processors."""

from ...template import Template
from ..layers.attention import BlockAttention
from ..layers.grid_sample import Sampling
from ..layers.matmul import PanelMatMul
from ..layers.rows import Rows
from .depthwise import Depthwise
from .depthwise_winograd import DepthwiseWinograd
from .direct import Direct
from .elementwise import Map
from .expanded_depthwise import ExpandedDepthwise
from .gradient_depthwise import DepthwiseGradient
from .gradient_direct import DirectGradient
from .gradient_rows import RowGradient
from .gradient_winograd import WinogradGradient
from .layered_winograd import LayeredWinograd
from .nested_winograd import NestedWinograd
from .normalization import Normalization
from .planar import Planar
from .planar_winograd import PlanarWinograd
from .pooling import Pool
from .row_winograd import RowWinograd
from .sliding_depthwise import SlidingDepthwise
from .staged_winograd import StagedWinograd
from .statistics import Statistics
from .turning_pointwise import TurningPointwise
from .winograd import Winograd

TEMPLATES: list[type[Template]] = [
    Planar,
    PlanarWinograd,
    TurningPointwise,
    Winograd,
    NestedWinograd,
    StagedWinograd,
    LayeredWinograd,
    RowWinograd,
    Direct,
    Depthwise,
    SlidingDepthwise,
    DepthwiseWinograd,
    ExpandedDepthwise,
    WinogradGradient,
    DirectGradient,
    RowGradient,
    DepthwiseGradient,
    Pool,
    Map,
    Statistics,
    Normalization,
    BlockAttention,
    PanelMatMul,
    Rows,
    Sampling,
]
