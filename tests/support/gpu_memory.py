"""Each process's share of a GPU's memory, from NVML."""

import ctypes


class _Process(ctypes.Structure):
    _fields_ = (("pid", ctypes.c_uint32), ("used", ctypes.c_uint64), ("instances", ctypes.c_uint64))


def charges(device_id):
    """Bytes by process id. In a container, those may be the host's ids."""
    nvml, device = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    processes, count = (_Process * 1024)(), ctypes.c_uint(1024)
    assert nvml.nvmlInit_v2() == 0
    assert nvml.nvmlDeviceGetHandleByUUID(device_id.encode(), ctypes.byref(device)) == 0
    assert nvml.nvmlDeviceGetComputeRunningProcesses_v3(device, ctypes.byref(count), processes) == 0
    return {process.pid: process.used for process in processes[: count.value]}
