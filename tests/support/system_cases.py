"""For looking at what a module asks of its system."""

import shutil
import subprocess
import tempfile

import numpy as np
from emulated import require
from models import Net

_UNARY = "Sin Tan Asin Acos Atan Sinh Cosh Asinh Atanh Log Exp Erf Tanh Round"


def every_function():
    """A model that calls all that it can of the C library, and its inputs. Sums keep the kernels few."""
    net, outputs = Net(), []
    for dtype in ("float32", "float64"):
        x = net.input(np.linspace(0.05, 0.95, 5).astype(dtype))
        terms = [net.node(operator, x) for operator in (*_UNARY.split(), "Cos")]
        terms += [net.Pow(x, x), net.Mod(x, np.array(0.3, dtype), fmod=1), net.Acosh(net.Add(x, np.array(1, dtype)))]
        terms += [net.Pow(np.array(base, dtype), x) for base in (2, 10)]
        outputs.append(net.Sum(*terms))
    return net.model(*outputs, net.Cast(x, to=10)), net.feeds


def dump(code, *options):
    """What llvm-objdump says of a library of any system."""
    require(shutil.which("llvm-objdump"), "llvm")
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        return subprocess.check_output(["llvm-objdump", *options, file.name], text=True)
