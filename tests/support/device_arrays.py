"""Arrays in the emulator's memory, as other libraries hand theirs over."""

import numpy as np

from voxc_runtime._cuda.arrays import DLTensor, _capsule_pointer
from voxc_runtime._cuda.device import Memory


class OnDevice:
    """An array in the emulator's memory, which faults if the host touches it."""

    def __init__(self, module, values):
        self.device, self.like = module._load().device, np.ascontiguousarray(values)
        self.memory = Memory(self.device, self.like.nbytes, "a test")
        self.device.call("copy", self.memory.address, self.like.ctypes.data, self.like.nbytes, 0)

    def numpy(self):
        values = np.empty_like(self.like)
        self.device.call("copy", values.ctypes.data, self.memory.address, values.nbytes, 0)
        return values


class WithInterface(OnDevice):
    def __init__(self, module, values, **changes):
        super().__init__(module, values)
        facts = {"shape": values.shape, "typestr": values.dtype.str, "data": (self.memory.address, False)}
        self.__cuda_array_interface__ = {"version": 3, **facts, **changes}


class WithDLPack(OnDevice):
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream):
        self.stream, self.current, capsule = stream, self.device._current(), self.like.__dlpack__()
        tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        tensor.data, tensor.device_type = self.memory.address, 2
        return capsule
