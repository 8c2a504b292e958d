"""Runs jobs on CUDA tensors where they are. Only their addresses go to the daemon."""

import sys
import threading
from functools import partial

from quantd import _arrays, _cuda
from quantd._cuda import NoIpcError
from quantd._errors import Error, UnavailableError
from quantd._job import Job
from quantd._regions import Regions
from quantd._wire import Channels, Message, check, pb


class IpcTransport:
    def __init__(self, channels: Channels, info: Message, timeout: float | None) -> None:
        self._channels = channels
        self._info = info
        self._timeout = timeout
        self._lock = threading.Lock()
        self._regions: Regions | None = None
        self._device_ids: dict[int, str] = {}

    def close(self) -> None:
        with self._lock:
            self._end_lease()

    def run(self, jobs: list[Job]) -> None:
        """Raises NoIpcError if the jobs must be copied instead."""
        if not self._channels.local:
            raise NoIpcError("the daemon is not on a Unix socket")
        limits = self._info.limits
        with self._lock:
            if self._regions is None or not self._regions.alive:
                self._end_lease()
                self._regions = Regions(self._channels, limits.regions_per_lease)
            regions = self._regions
            try:
                with regions.lock:
                    for call in self._plan(jobs):
                        self._call(call, regions)
            except NoIpcError:
                raise
            except BaseException:
                # The daemon may still be writing, and PyTorch is about to reuse the outputs.
                self._end_lease()
                raise

    def _end_lease(self) -> None:
        if self._regions is not None:
            with self._regions.lock:
                self._regions.close()
            self._regions = None

    def _plan(self, jobs: list[Job]) -> list[list[Job]]:
        """Makes the outputs, and groups the jobs so that each call's regions fit in the lease."""
        limits = self._info.limits
        calls: list[list[Job]] = [[]]
        regions = 0
        for job in jobs:
            like = next(iter(job.inputs.values()))
            job.outputs = {p: _arrays.empty(like, e) for p, e in job.output_extents().items()}
            regions += len(job.inputs) + len(job.outputs)
            if regions > limits.regions_per_lease or len(calls[-1]) == limits.items_per_request:
                calls.append([])
                regions = len(job.inputs) + len(job.outputs)
            calls[-1].append(job)
        return calls

    def _device_id(self, index: int) -> str:
        if index not in self._device_ids:
            uuid = sys.modules["torch"].cuda.get_device_properties(index).uuid
            served = {f"GPU-{uuid}", f"MIG-{uuid}"} & {device.id for device in self._info.devices}
            if not served:
                raise NoIpcError(f"the daemon does not serve GPU-{uuid}")
            self._device_ids[index] = served.pop()
        return self._device_ids[index]

    def _fill(self, regions: Regions, job: Job, part: str, buffer: Message) -> None:
        matrix = job.inputs[part] if part in job.inputs else job.outputs[part]
        rows, width = matrix.shape
        if rows * width == 0:
            return
        address = matrix.data_ptr()
        allocation = _cuda.allocation_of(address)
        if allocation is None:
            raise NoIpcError(
                "their memory has no IPC handle, as with expandable_segments or cudaMallocAsync "
                "in PYTORCH_CUDA_ALLOC_CONF"
            )
        device = self._device_id(matrix.device.index)
        try:
            buffer.region.region = regions.name(allocation, device)
        except UnavailableError:
            raise
        except Error as error:
            raise NoIpcError(f"the daemon could not map their memory: {error}") from None
        buffer.row_pitch = matrix.stride(0) if rows > 1 else width
        buffer.region.offset = address - allocation.base
        buffer.region.length = (rows - 1) * buffer.row_pitch + width

    def _call(self, jobs: list[Job], regions: Regions) -> None:
        torch = sys.modules["torch"]
        request = getattr(pb, f"{jobs[0].rpc}Request")()
        by_device: dict[int, list[Job]] = {}
        for job in jobs:
            by_device.setdefault(next(iter(job.inputs.values())).device.index, []).append(job)
        for index, some in by_device.items():
            with torch.cuda.device(index):
                # The inputs are then written, and earlier users of the outputs' memory are done.
                torch.cuda.current_stream().synchronize()
                for job in some:
                    job.add_item(request, None, partial(self._fill, regions, job))
        response = self._channels.call(jobs[0].rpc, request, self._timeout, spread=False)
        sent = [job for some in by_device.values() for job in some]
        for job, result in zip(sent, response.results, strict=True):
            check(result, job.index)
            job.note(result)
