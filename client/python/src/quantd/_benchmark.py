"""The Benchmark call."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from quantd._wire import Channels, Message, check


def rows(
    channels: Channels, request: Message, labels: Sequence[dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """Each case's label with its figures. Closing the iterator cancels what is left."""
    metadata = channels.metadata()
    stream = channels.method("Benchmark", "unary_stream")(request, metadata=metadata)
    try:
        for index, (label, row) in enumerate(zip(labels, stream, strict=True)):
            check(row, index)
            seconds = statistics.median(row.seconds)
            traffic_seconds = statistics.median(row.traffic_seconds)
            yield label | {
                "seconds": seconds,
                "traffic_seconds": traffic_seconds,
                "limit_ratio": traffic_seconds / seconds,
                "bytes": row.bytes,
                "bytes_per_second": row.bytes / seconds,
                "mean_squared_error": row.mean_squared_error,
                "samples": list(row.seconds),
                "throttle_reasons": list(row.throttle_reasons),
                "other_processes": row.other_processes,
                "readings": {field.name: value for field, value in row.readings.ListFields()},
            }
    except grpc.RpcError as error:
        raise channels.explain(error, metadata) from None
    finally:
        stream.cancel()
