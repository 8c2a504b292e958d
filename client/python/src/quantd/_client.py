"""The public client."""

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from quantd import _arrays, _benchmark
from quantd._arrays import Array
from quantd._copied import CopiedTransport
from quantd._credentials import Credentials, PathName, default_address
from quantd._cuda import NoIpcError
from quantd._errors import CopyWarning, Error, InvalidArgumentError
from quantd._fused import FUSED_OPS, result_shape
from quantd._ipc import IpcTransport
from quantd._job import Job
from quantd._jobs import Jobs
from quantd._layout import ORIENTATIONS, SCALE_LAYOUTS, SCALE_ROUNDINGS, Layout
from quantd._private import PrivateDaemon
from quantd._quantized import Quantized, Statistics, index_of
from quantd._wire import Channels, Message, pb

_CONNECTIONS = 8


def _choice(prefix: str, value: str, choices: Sequence[str]) -> str:
    """The name of an enum's value on the wire."""
    index_of(prefix, value, choices)
    return f"{prefix}_{value}".upper().replace("-", "_")


def _layout_fields(scale_layout: str, orientation: str) -> dict[str, Any]:
    return {
        "scale_layout": _choice("scale_layout", scale_layout, SCALE_LAYOUTS),
        "orientation": _choice("orientation", orientation, ORIENTATIONS),
    }


def _listed(tensors: Sequence[Any]) -> Sequence[Any]:
    if hasattr(tensors, "shape"):
        raise InvalidArgumentError("give a list of tensors; for one, [tensor]")
    return tensors


class Client:
    """A connection to one daemon. Thread-safe, but only for the process that made it.

    `address` is HOST:PORT or unix:PATH. It defaults to $QUANTD_SERVER, and then to 127.0.0.1:7470.
    `timeout` limits each call to the daemon, in seconds. The other arguments are quantctl's
    flags of the same names, and default to $QUANTD_TLS_CA and so on.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        timeout: float | None = None,
        tls_ca: PathName = None,
        tls_cert: PathName = None,
        tls_key: PathName = None,
        tls_server_name: str | None = None,
        token_file: PathName = None,
    ) -> None:
        address = address or default_address()
        credentials = Credentials(tls_ca, tls_cert, tls_key, tls_server_name, token_file)
        self._channels = Channels(address, _CONNECTIONS, credentials)
        self._info = self._channels.info()
        self._formats = {description.name: description for description in self._info.formats}
        self._copied = CopiedTransport(self._channels, self._info.limits, timeout)
        self._ipc = IpcTransport(self._channels, self._info, timeout)
        self._reasons_told: set[str] = set()
        self._process = os.getpid()
        self._daemon: PrivateDaemon | None = None

    @classmethod
    def private(cls, *, devices: str = "auto", timeout: float | None = None) -> "Client":
        """Starts a daemon of its own on `devices`, which stops when the client closes."""
        daemon = PrivateDaemon(devices)
        client = cls(daemon.address, timeout=timeout)
        client._daemon = daemon
        return client

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        # After a fork, the connections and the lease are still the parent's.
        if os.getpid() != self._process:
            return
        self._ipc.close()
        # This cancels the calls in flight, which a daemon that has frozen would never answer.
        self._channels.close()
        self._copied.close()
        if self._daemon is not None:
            self._daemon.stop()

    def info(self) -> Message:
        """The daemon's GetInfoResponse: its version, devices, formats and limits."""
        self._refuse_if_forked()
        return self._channels.info()

    @property
    def jobs(self) -> Jobs:
        """Submits, lists, waits for and cancels checkpoint jobs on the daemon's host."""
        self._refuse_if_forked()
        return Jobs(self._channels)

    def quantize(
        self,
        tensors: Sequence[Array],
        format: str,
        *,
        scale_layout: str = "plain",
        orientation: str = "rowwise",
        amax: float | None = None,
        global_scale: float | None = None,
        amax_cap: float | None = None,
        scale_rounding: str | None = None,
        stochastic_seed: int | None = None,
        statistics: Sequence[Statistics] | None = None,
        hadamard: bool = False,
        transposed_amax: float | None = None,
    ) -> list[Quantized]:
        """Casts each tensor, seen as a matrix with its leading axes folded into rows.

        The options are those of docs/formats.md. CUDA tensors are read after the work on their
        device's current stream, and the results are ready on return. With `statistics`, one for
        each tensor, four-bit codes are those that change its layer's output least.
        """
        jobs = self._casting(
            tensors,
            format,
            scale_layout=scale_layout,
            orientation=orientation,
            amax=amax,
            global_scale=global_scale,
            amax_cap=amax_cap,
            scale_rounding=scale_rounding,
            stochastic_seed=stochastic_seed,
            hadamard=hadamard,
            transposed_amax=transposed_amax,
        )
        if statistics is not None:
            if len(statistics) != len(jobs):
                raise InvalidArgumentError("give one Statistics for each tensor")
            for job, one in zip(jobs, statistics, strict=True):
                job.add_statistics(one)
        self._run(jobs)
        return [_result(job) for job in jobs]

    def silu_mul_quantize(
        self,
        tensors: Sequence[Array],
        format: str,
        *,
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        **options: Any,
    ) -> list[Quantized]:
        """Casts silu(gate) * up, where they are the halves of each 16-bit tensor's last axis.

        It takes the options of `quantize`, and `wide=True` to get that result as it is too.
        """
        jobs = self._casting(tensors, format, "silu-mul", **options)
        for job in jobs:
            job.fused_options = {"limit": limit, "alpha": alpha, "beta": beta}
        self._run(jobs)
        return [_result(job) for job in jobs]

    def silu_mul_backward_quantize(
        self,
        gradients: Sequence[Array],
        tensors: Sequence[Array],
        format: str,
        *,
        limit: float | None = None,
        alpha: float = 1.0,
        beta: float = 0.0,
        **options: Any,
    ) -> list[Quantized]:
        """Casts the gradient of each input of SiLU-mul, from the gradient of its result.

        It takes the options of `silu_mul_quantize`.
        """
        jobs = self._casting(tensors, format, "silu-mul-backward", **options)
        if len(_listed(gradients)) != len(jobs):
            raise InvalidArgumentError("give one gradient for each tensor")
        for job in jobs:
            job.fused_options = {"forward": {"limit": limit, "alpha": alpha, "beta": beta}}
            job.add_operand("gradient", gradients[job.index])
        self._run(jobs)
        return [_result(job) for job in jobs]

    def rms_norm_quantize(
        self,
        tensors: Sequence[Array],
        weight: Array,
        format: str,
        *,
        eps: float = 1e-6,
        residuals: Sequence[Array] | None = None,
        weight_plus_one: bool = False,
        **options: Any,
    ) -> list[Quantized] | list[tuple[Quantized, Array]]:
        """Casts each 16-bit tensor's RMSNorm. With residuals, it gives each sum too.

        It takes the options of `quantize`, and `wide=True` to get the norm as it is too.
        """
        op = "rms-norm" if residuals is None else "add-rms-norm"
        jobs = self._casting(tensors, format, op, **options)
        if residuals is not None and len(_listed(residuals)) != len(jobs):
            raise InvalidArgumentError("give one residual for each tensor")
        for job in jobs:
            job.fused_options = {"epsilon": eps, "weight_plus_one": weight_plus_one}
            job.add_operand("weight", weight)
            if residuals is not None:
                job.add_operand("residual", residuals[job.index])
        self._run(jobs)
        if residuals is None:
            return [_result(job) for job in jobs]
        return [(_result(job), _output(job, "sum")) for job in jobs]

    def dequantize(self, tensors: Sequence[Quantized], dtype: object = None) -> list[Array]:
        """Restores each tensor to `dtype`, or to the type that it came from."""
        jobs = [self._restoring(index, one, dtype) for index, one in enumerate(_listed(tensors))]
        self._run(jobs)
        restored = []
        for job, tensor in zip(jobs, tensors, strict=True):
            values = _arrays.from_bytes(job.outputs["values"], job.dtype, tuple(tensor.shape))
            for expert, count in enumerate(() if tensor.row_counts is None else tensor.row_counts):
                values[expert, max(int(count), 0) :] = 0
            restored.append(values)
        return restored

    def benchmark(
        self,
        formats: Sequence[str],
        shapes: Sequence[tuple[int, int]],
        *,
        operation: str = "quantize",
        dtype: object = "bf16",
        scale_layout: str = "plain",
        orientation: str = "rowwise",
        amax_given: bool = False,
        fused_op: str | None = None,
        hadamard: bool = False,
        stochastic: bool = False,
        samples: int = 10,
        device: str = "",
    ) -> Iterator[dict[str, Any]]:
        """Times each format at each shape on the daemon's own buffers, and yields the rows."""
        self._refuse_if_forked()
        request = pb.BenchmarkRequest(device=device, samples=samples)
        common = _layout_fields(scale_layout, orientation) | {
            "operation": _choice("operation", operation, ["quantize", "dequantize"]),
            "dtype": f"DATA_TYPE_{_arrays.wide_type(dtype).upper()}",
            "hadamard": hadamard,
            "stochastic": stochastic,
        }
        if fused_op is not None:
            common["fused_op"] = _choice("fused_op", fused_op, [op for op in FUSED_OPS if op])
        labels = []
        for rows, columns in shapes:
            for name, description in map(self._describe, formats):
                given = amax_given and Layout(description).uses_tensor_amax
                request.cases.add(
                    format=name, rows=rows, columns=columns, amax_given=given, **common
                )
                labels.append({"format": name, "operation": operation, "M": rows, "K": columns})
        return _benchmark.rows(self._channels, request, labels)

    def _refuse_if_forked(self) -> None:
        """A fork copies none of the threads that calls wait for."""
        if os.getpid() != self._process:
            raise Error(
                "a Client cannot be used after fork(); make one in each process, and start "
                'processes with the "spawn" or "forkserver" method'
            )

    def _describe(self, name: str) -> tuple[str, Message]:
        """A format's name with its rule, and its description."""
        description = self._formats.get(name.partition(":")[0])
        if description is None:
            raise InvalidArgumentError(
                f"unknown format {name!r}; the daemon, quantd {self._info.version}, "
                f"has {', '.join(self._formats)}"
            )
        bare = ":" not in name and description.rules
        return f"{name}:{description.rules[0]}" if bare else name, description

    def _casting(
        self,
        tensors: Sequence[Array],
        format: str,
        fused_op: str | None = None,
        *,
        scale_layout: str = "plain",
        orientation: str = "rowwise",
        amax: float | None = None,
        global_scale: float | None = None,
        amax_cap: float | None = None,
        scale_rounding: str | None = None,
        stochastic_seed: int | None = None,
        wide: bool = False,
        hadamard: bool = False,
        transposed_amax: float | None = None,
    ) -> list[Job]:
        name, description = self._describe(format)
        options = _layout_fields(scale_layout, orientation) | {"format": name, "want_wide": wide}
        numbers = {
            "amax": amax,
            "global_scale": global_scale,
            "amax_cap": amax_cap,
            "transposed_amax": transposed_amax,
        }
        if hadamard:
            options["hadamard"] = True
        if any(math.prod(getattr(value, "shape", ())) != 1 for value in numbers.values()):
            raise InvalidArgumentError(f"each of {', '.join(numbers)} is one number")
        options |= {key: float(value) for key, value in numbers.items() if value is not None}
        if stochastic_seed is not None:
            options["stochastic_seed"] = stochastic_seed
        if scale_rounding is not None:
            options["scale_rounding"] = _choice("scale_rounding", scale_rounding, SCALE_ROUNDINGS)
        layout = Layout(description, scale_layout, orientation, fused_op, wide)

        jobs = []
        for index, tensor in enumerate(_listed(tensors)):
            array = _arrays.as_array(tensor, index)
            dtype = _arrays.wide_type(array.dtype, index)
            shape = result_shape(tuple(array.shape), fused_op)
            rows, columns = _arrays.matrix_shape(shape)
            inputs = {"values": _arrays.as_bytes(array, rows)}
            jobs.append(Job(index, layout, dtype, rows, columns, inputs, dict(options), shape))
        return jobs

    def _restoring(self, index: int, tensor: Quantized, dtype: object) -> Job:
        layout = Layout(self._describe(tensor.format)[1], tensor.scale_layout)
        rows, columns = _arrays.matrix_shape(tuple(tensor.shape))
        if tensor.row_counts is not None and (
            layout.scale_layout != "plain"
            or layout.format.region_rows > 1
            or math.prod(getattr(tensor.global_scale, "shape", ())) > 1
        ):
            raise InvalidArgumentError(
                "its experts were cast apart; use quantd.ops.dequantize", index
            )
        inputs = {}
        for part in layout.parts:
            if getattr(tensor, part) is None:
                raise InvalidArgumentError(f"it has no row-wise {part}", index)
            array = _arrays.as_array(getattr(tensor, part), index)
            extent = layout.extent(part, rows, columns)
            if part == "scale" and layout.by_column and array.shape == (rows, extent[0]):
                array = _arrays.by_column(array, extent[1] // 4)
            if math.prod(array.shape) * array.itemsize != math.prod(extent):
                raise InvalidArgumentError(f"the size of its {part} does not suit its shape", index)
            inputs[part] = _arrays.as_bytes(array, extent[0])
        if len({str(getattr(matrix, "device", "cpu")) for matrix in inputs.values()}) > 1:
            raise InvalidArgumentError("its data and scale are on different devices", index)
        options = _layout_fields(tensor.scale_layout, "rowwise") | {"format": tensor.format}
        del options["orientation"]
        if (global_scale := tensor.global_scale) is not None:
            options["global_scale"] = getattr(global_scale, "item", lambda: global_scale)()
        wide = _arrays.wide_type(tensor.dtype if dtype is None else dtype, index)
        return Job(index, layout, wide, rows, columns, inputs, options)

    def _run(self, jobs: list[Job]) -> None:
        def on_gpu(job: Job) -> bool:
            return job.rows * job.columns > 0 and all(map(_arrays.is_cuda, job.inputs.values()))

        self._refuse_if_forked()
        copied = [job for job in jobs if not on_gpu(job)]
        if len(copied) < len(jobs):
            try:
                self._ipc.run([job for job in jobs if on_gpu(job)])
            except NoIpcError as reason:
                copied = jobs
                if str(reason) not in self._reasons_told:
                    self._reasons_told.add(str(reason))
                    warnings.warn(f"copying CUDA tensors, because {reason}", CopyWarning, 3)
        if copied:
            self._copied.run(copied)


def _output(job: Job, part: str) -> Array:
    output = job.layout.output(part, job.shape, job.dtype)
    array = _arrays.from_bytes(job.outputs[part], output.number_type, output.shape)
    return array if output.view is None else array.T[: output.view[0][0]]


def _result(job: Job) -> Quantized:
    parts = {part: _output(job, part) for part in job.outputs if part != "sum"}
    result = Quantized(job.options["format"], job.shape, **parts, dtype=job.dtype)
    result.scale_layout, result._nonfinite = job.layout.scale_layout, job.nonfinite
    if job.layout.format.has_global_scale:
        like = next(iter(parts.values()))
        result.global_scale = _arrays.scalar_like(like, job.global_scale)
        result.hadamard = "hadamard" in job.options
        if result.transposed_data is not None:
            own = job.transposed_global_scale if result.hadamard else job.global_scale
            result.transposed_global_scale = _arrays.scalar_like(like, own)
    return result
