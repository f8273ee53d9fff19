"""The back end for each device, imported when it is first needed."""

from rowfold.planning.job import Backend
from rowfold.runtime.libraries import HOST, Device
from rowfold.support import forks

BACKENDS: dict[Device, Backend] = {}


def backend_for(device: Device) -> Backend:
    with forks.lock:
        if device not in BACKENDS:
            BACKENDS[device] = _new_backend(device)
        return BACKENDS[device]


def _new_backend(device: Device) -> Backend:
    if device == HOST:
        from rowfold.cpu.backend import CpuBackend

        return CpuBackend()
    try:
        from rowfold.gpu.backend import GpuBackend
        from rowfold.gpu.runtime.driver import Driver
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"arrays on {device} need {error.name}: install rowfold with its [gpu] extra"
        ) from error
    return GpuBackend(Driver(device.kind, device.number))


def synchronize() -> None:
    """Wait for every GPU that rowfold has used; raise if a kernel met a bad index or value.

    Example:
        >>> rows = rf.get_rows(np.eye(3), [2, 0])
        >>> rf.synchronize()  # on a GPU, a bad id would raise here
    """
    for backend in list(BACKENDS.values()):
        backend.synchronize()
