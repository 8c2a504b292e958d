"""The messages of the wire contract, and connections that carry them."""

import itertools
import os
import random
import time
from importlib import resources
from types import SimpleNamespace
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from quantd import _policy
from quantd._credentials import Credentials
from quantd._errors import Error, InvalidArgumentError, UnavailableError, error_for
from quantd._policy import Remedy, remedy_for

Message = Any


def _load_contract() -> SimpleNamespace:
    # Classes made from a descriptor work with any protobuf runtime. Generated code would not.
    encoded = resources.files("quantd").joinpath("contract.binpb").read_bytes()
    pool = descriptor_pool.DescriptorPool()
    classes: dict[str, type] = {}
    for file in descriptor_pb2.FileDescriptorSet.FromString(encoded).file:
        types = pool.AddSerializedFile(file.SerializeToString()).message_types_by_name
        classes |= {name: message_factory.GetMessageClass(one) for name, one in types.items()}
    return SimpleNamespace(**classes)


pb = _load_contract()

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # Otherwise channels to one address share one connection.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.keepalive_time_ms", 1000 * _policy.PING_INTERVAL_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * _policy.PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * _policy.PING_TIMEOUT_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),
    # The default lets the pause between tries to connect grow to two minutes.
    ("grpc.max_reconnect_backoff_ms", 2000),
]

Metadata = list[tuple[str, str]]


def _new_id() -> str:
    return os.urandom(8).hex()


class Channels:
    """Connections to one daemon. Each opens when it is first used. Thread-safe."""

    def __init__(self, address: str, count: int, credentials: Credentials) -> None:
        self.address = address
        self.local = address.startswith("unix:")
        self._credentials = credentials
        self._name = _new_id()
        self._channels = [credentials.open(address, [*_OPTIONS]) for _ in range(count)]
        self._methods: dict[tuple[str, int], Any] = {}
        self._turns = itertools.count()

    def close(self) -> None:
        for channel in self._channels:
            channel.close()

    def metadata(self, slot: int = 0) -> Metadata:
        """For one call. The first entry is an id that the daemon's log quotes."""
        names = [("quantd-request-id", _new_id()), ("quantd-connection", f"{self._name}-{slot}")]
        names.append(("quantd-client", self._name))
        return names + self._credentials.metadata(self.address)

    def method(
        self, name: str, kind: str = "unary_unary", slot: int = 0, service: str = "QuantService"
    ) -> Any:
        if (name, slot) not in self._methods:
            self._methods[name, slot] = getattr(self._channels[slot], kind)(
                f"/quantd.v1.{service}/{name}",
                request_serializer=getattr(pb, f"{name}Request").SerializeToString,
                response_deserializer=getattr(pb, f"{name}Response").FromString,
            )
        return self._methods[name, slot]

    def call(self, name: str, request: Message, timeout: float | None, spread: bool) -> Message:
        """Backs off and tries again while the daemon is busy. `spread` takes channels in turn."""
        slot = next(self._turns) % len(self._channels) if spread else 0
        give_up = time.monotonic() + (_policy.BUSY_SECONDS if timeout is None else timeout)
        pause = 0.002
        while True:
            metadata = self.metadata(slot)
            try:
                response = self.method(name, slot=slot)(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                if remedy_for(error.code().value[0]) != Remedy.WAIT or time.monotonic() > give_up:
                    raise self.explain(error, metadata) from None
            else:
                # An item waits too, as when its GPU is short of memory.
                remedies = [remedy_for(one.error.code) for one in getattr(response, "results", ())]
                if Remedy.WAIT not in remedies or time.monotonic() > give_up:
                    break
            time.sleep(pause * random.uniform(0.5, 1.5))
            pause = min(2 * pause, 0.5)
        for result in getattr(response, "results", ()):
            if result.HasField("error"):
                result.error.message += f" (request {metadata[0][1]})"
        return response

    def info(self) -> Message:
        """Unless it refuses the caller, a daemon that gives none in time is out of reach."""
        try:
            info = self.call("GetInfo", pb.GetInfoRequest(), _policy.CONNECT_SECONDS, False)
        except InvalidArgumentError:
            raise
        except Error as error:
            raise UnavailableError(str(error)) from None
        if _policy.is_too_old(info.version):
            raise InvalidArgumentError(
                f"the daemon at {self.address}, quantd {info.version}, is too old for this client, "
                f"which needs {_policy.OLDEST_DAEMON} or later"
            )
        return info

    def explain(self, error: Any, metadata: Metadata) -> Error:
        details = error.details()
        if error.code() == grpc.StatusCode.UNIMPLEMENTED:
            details = f"the daemon is too old for this call: {details}"
        message = f"{self.address}: {details} (request {metadata[0][1]})"
        return error_for(error.code().value[0], message)


def check(result: Message, item: int | None = None) -> None:
    """Raises the error of one item's result, if it has one."""
    if result.HasField("error"):
        raise error_for(result.error.code, result.error.message, item)
