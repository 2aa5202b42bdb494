"""What another process has compiled is used without importing TVM."""

import subprocess
import sys

STEP = """
import sys, torch, voxc
torch.manual_seed(0)
model = voxc.torch.accelerate(torch.nn.Sequential(torch.nn.Conv3d(2, 3, 1), torch.nn.InstanceNorm3d(3, affine=True)))
model(torch.randn(1, 2, 3, 4, 5)).sin().sum().backward()
print("tvm" in sys.modules, model[0].weight.grad.tolist())
"""


def test_a_second_training_process_needs_no_tvm(tmp_path, monkeypatch):
    monkeypatch.setenv("VOXC_CACHE_DIR", str(tmp_path))
    cold, warm = (subprocess.check_output([sys.executable, "-c", STEP], text=True).split(" ", 1) for _ in range(2))
    assert (cold[0], warm[0]) == ("True", "False")
    assert warm[1] == cold[1]
