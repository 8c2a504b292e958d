"""Runs jobs whose bytes travel in messages: cut into slabs, with several in flight."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import grpc
import numpy as np
import xxhash

from quantd import _arrays, _policy
from quantd._job import Job
from quantd._layout import Layout, Window
from quantd._wire import Channels, Message, check, pb

_CALLS_IN_FLIGHT = 8
# What a daemon derives from those of one column.
_BYTES_OF_STATISTICS = 784
_DATA_LOSS = grpc.StatusCode.DATA_LOSS.value[0]

Slab = tuple[Job, Window]


def _intact(result: Message) -> bool:
    """Whether an item's bytes came through both ways. If not, its result has an error."""
    if hasattr(result, "checksum") and result.HasField("checksum"):
        digest = xxhash.xxh3_64()
        for part in (
            "values",
            "data",
            "scale",
            "transposed_data",
            "transposed_scale",
            "sum",
            "wide",
        ):
            digest.update(getattr(result, part, b""))
        if digest.intdigest() != result.checksum:
            result.error.code = _DATA_LOSS
            result.error.message = "the response's bytes do not match their checksum"
    return _policy.remedy_for(result.error.code) != _policy.Remedy.RESEND


class CopiedTransport:
    def __init__(self, channels: Channels, limits: Message, timeout: float | None) -> None:
        self._channels = channels
        self._timeout = timeout
        self._checksums = not channels.local
        self._slab_bytes, self._max_items = _policy.call_size(
            limits.message_bytes, limits.queued_bytes, limits.items_per_request
        )
        self._longest_row = min(limits.message_bytes // 2, limits.queued_bytes // 4)
        self._pool = ThreadPoolExecutor(_CALLS_IN_FLIGHT, "quantd")

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def run(self, jobs: list[Job]) -> None:
        """The jobs are all of one kind."""
        likes = [next(iter(job.inputs.values())) for job in jobs]
        for job in jobs:
            job.inputs = {part: _arrays.to_host(matrix) for part, matrix in job.inputs.items()}
            job.outputs = {p: np.empty(e, np.uint8) for p, e in job.output_extents().items()}
        pieces = [piece for job in jobs for piece in self._pieces(job)]
        slabs = [(piece, window) for piece in pieces for window in self._cut(piece)]
        self._supply_amaxes(slabs)
        self._send(jobs[0].rpc, slabs, self._take)
        nonfinite = {piece.index for piece in pieces if piece.nonfinite}
        for job, like in zip(jobs, likes, strict=True):
            job.nonfinite = job.index in nonfinite
            job.outputs = {p: _arrays.from_host(like, matrix) for p, matrix in job.outputs.items()}

    def _cut(self, job: Job) -> Iterator[Window]:
        elements = self._slab_bytes // job.bytes_of_an_element
        if job.only_row is None:
            return job.layout.windows(job.rows, job.columns, elements, job.quantizes)
        windows = job.layout.windows(1, job.columns, elements, job.quantizes)
        return (replace(window, row=job.only_row) for window in windows)

    def _pieces(self, job: Job) -> list[Job]:
        """A row of fp8-row that is too long for a call is cast as fp8-tensor, which can be cut."""
        whole_rows = job.quantizes and job.layout.format.name == "fp8-row"
        whole_rows &= job.layout.fused_op is None
        if not whole_rows or job.columns * job.item_bytes <= self._longest_row:
            return [job]
        layout = Layout(pb.FormatDescription(element_bits=8, scale_type="f32"))
        return [
            replace(
                job,
                layout=layout,
                options=job.options | {"format": "fp8-tensor"},
                outputs=job.outputs | {"scale": job.outputs["scale"][row : row + 1]},
                only_row=row,
            )
            for row in range(job.rows)
        ]

    def _supply_amaxes(self, slabs: list[Slab]) -> None:
        """A tensor that is cut needs its amax first, unless the caller gave it."""

        def needs_amax(job: Job, window: Window) -> bool:
            given = "amax" in job.options or "global_scale" in job.options
            cut = (window.rows, window.columns) != (job.rows, job.columns)
            return job.quantizes and job.layout.uses_tensor_amax and cut and not given

        waiting = [slab for slab in slabs if needs_amax(*slab)]
        found: dict[int, list[Message]] = {id(job): [] for job, _ in waiting}
        self._send("Amax", waiting, lambda job, _, result: found[id(job)].append(result))
        for job in {id(job): job for job, _ in waiting}.values():
            for name in ("amax", "transposed_amax") if "hadamard" in job.options else ("amax",):
                job.options[name] = float(np.max([getattr(one, name) for one in found[id(job)]]))

    def _pack(self, slabs: list[Slab]) -> list[list[Slab]]:
        calls: list[list[Slab]] = []
        used = 0
        for job, window in slabs:
            size = window.rows * window.columns * job.bytes_of_an_element
            size += window.columns * _BYTES_OF_STATISTICS * ("statistics" in job.options)
            if not calls or used + size > self._slab_bytes or len(calls[-1]) == self._max_items:
                calls.append([])
                used = 0
            calls[-1].append((job, window))
            used += size
        return calls

    def _send(
        self, rpc: str, slabs: list[Slab], take: Callable[[Job, Window, Message], None]
    ) -> None:
        calls = self._pack(slabs)

        def send(call: list[Slab]) -> None:
            request = getattr(pb, f"{rpc}Request")()
            for job, window in call:
                job.add_item(request, window, partial(self._fill, job, window))
            for item in request.items if rpc != "Amax" else ():
                item.want_checksum = self._checksums
            for _ in range(_policy.MAX_SENDS):
                response = self._channels.call(rpc, request, self._timeout, spread=len(calls) > 1)
                if all(map(_intact, response.results)):
                    break
            for (job, window), result in zip(call, response.results, strict=True):
                check(result, job.index)
                take(job, window, result)

        list(self._pool.map(send, calls) if len(calls) > 1 else map(send, calls))

    def _fill(self, job: Job, window: Window, part: str, buffer: Message) -> None:
        if part in job.inputs:
            buffer.content = content = job.inputs[part][job.place(part, window)].tobytes()
            if self._checksums:
                buffer.checksum = xxhash.xxh3_64_intdigest(content)

    @staticmethod
    def _take(job: Job, window: Window, result: Message) -> None:
        job.note(result)
        for part, matrix in job.outputs.items():
            target = matrix[job.place(part, window)]
            target[...] = np.frombuffer(getattr(result, part), np.uint8).reshape(target.shape)
