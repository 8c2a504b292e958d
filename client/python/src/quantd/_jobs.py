"""Jobs that run on a daemon's host. docs/jobs.md describes them."""

import contextlib
import json
import time
import uuid
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import grpc

from quantd import _policy
from quantd._credentials import Credentials, default_address
from quantd._errors import Error, InvalidArgumentError, UnavailableError
from quantd._policy import Remedy, remedy_for
from quantd._results import Progress, Report, conclude, follow
from quantd._spec import arguments_of, as_text, as_texts, spec_of
from quantd._wire import Channels, Message, pb

_JSON_VERSION = 1
_PAUSE_SECONDS = 0.2
_CANCEL_SECONDS = 10
_CALLERS_FAULTS = {
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.PERMISSION_DENIED,
    grpc.StatusCode.UNIMPLEMENTED,
}


def _word_for(message: Message, field: str) -> str:
    values = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number
    found = values.get(getattr(message, field))
    return str(found.name).partition("_")[2].lower() if found else ""


def _as_dict(job: Message) -> dict[str, Any]:
    """What `quantctl jobs show --json` prints."""
    found = {"version": _JSON_VERSION, "id": job.id, "state": _word_for(job, "state")}
    found |= {"command": job.command, "request_id": job.request_id, "tries": job.tries}
    texts = {name: getattr(job, name) for name in ("create_time", "start_time", "end_time")}
    texts |= {"error": job.result.message, "output": job.result.output}
    found |= {name: text for name, text in texts.items() if text}
    if job.HasField("stage"):
        found["stage"] = _word_for(job.stage, "kind")
        found |= {"done": job.progress.done, "total": job.stage.total}
    return found | ({"report": json.loads(job.result.report)} if job.result.report else {})


class Jobs:
    """`Client.jobs`. Each call rides out a dropped link, and a restart of the daemon.

    A job is described by a dict, as `quantctl jobs show --json` prints it.
    """

    def __init__(self, channels: Channels) -> None:
        self._channels = channels

    def submit(
        self, command: str, *arguments: object, request_id: str | None = None, **keywords: object
    ) -> str:
        """Starts `quantctl COMMAND` on the daemon's host, and returns the job's id.

        The arguments are the command's, and the keywords are its flags, as for
        `quantd.quantize_checkpoint`. The same job with the same `request_id` is started only once.
        """
        names = arguments_of(command)
        if len(arguments) > len(names) or keywords.keys() & names[: len(arguments)]:
            raise InvalidArgumentError(f"{command} takes {' and '.join(names)}, once each")
        spec = spec_of(command, keywords | dict(zip(names, arguments, strict=False)))
        return self._submit(spec, request_id or str(uuid.uuid4()))

    def get(self, id: str) -> dict[str, Any]:
        return _as_dict(self._call("GetJob", pb.GetJobRequest(id=as_text("id", id))).job)

    def list(self) -> list[dict[str, Any]]:
        """The oldest first, and with no reports."""
        page = self._call("ListJobs", pb.ListJobsRequest())
        jobs = [*page.jobs]
        while page.next_page_token:
            page = self._call("ListJobs", pb.ListJobsRequest(page_token=page.next_page_token))
            jobs += page.jobs
        return [_as_dict(job) for job in jobs]

    def wait(
        self, id: str, *, progress: Progress | None = None, timeout: float | None = None
    ) -> Report:
        """Returns the job's report, or raises as a local job would.

        After `timeout` seconds it raises TimeoutError. The job goes on, however the wait ends.
        """
        # gRPC takes a deadline that is centuries away for one that has passed.
        timeout = timeout if timeout is not None and timeout < 1e9 else None
        return conclude(follow(self._events(as_text("id", id), False, timeout), progress))

    def cancel(self, id: str) -> dict[str, Any]:
        """Returns once the job has ended. One that had published its output is done."""
        self._cancel(as_text("id", id), _policy.JOB_CALL_SECONDS)
        return self.get(id)

    def _submit(self, spec: Message, request_id: str) -> str:
        request = pb.SubmitJobRequest(spec=spec, request_id=as_text("request_id", request_id))
        try:
            return str(self._call("SubmitJob", request).job.id)
        except UnavailableError as error:
            raise UnavailableError(f"{error}; send it again with {request_id=}") from None

    def _cancel(self, id: str, seconds: float) -> None:
        self._call("CancelJob", pb.CancelJobRequest(id=id), seconds)
        for _ in self._events(id, False, patience=seconds):
            pass

    def _run(self, spec: Message, request_id: str, progress: Progress | None) -> Report:
        """An exception here, such as Ctrl-C's, cancels the job, as it does a local one."""
        id = None
        try:
            id = self._submit(spec, request_id)
            result = follow(self._events(id, True), progress)
        except BaseException as error:
            # Nothing was made, or the daemon is out of reach.
            if isinstance(error, (Error if id is None else UnavailableError) | SystemExit):
                raise
            try:
                self._cancel(id or self._submit(spec, request_id), _CANCEL_SECONDS)
            except Error as failure:
                warnings.warn(f"the job may not be cancelled: {failure}", stacklevel=1)
            raise
        return conclude(result)

    def _pause_or_raise(self, error: Any, metadata: Any, give_up: float) -> None:
        explained = self._channels.explain(error, metadata)
        if error.code() in _CALLERS_FAULTS:
            raise InvalidArgumentError(str(explained)) from None
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            raise UnavailableError(str(explained)) from None
        if remedy_for(error.code().value[0]) != Remedy.MOVE or time.monotonic() > give_up:
            raise explained from None
        time.sleep(_PAUSE_SECONDS)

    def _call(
        self, name: str, request: Message, seconds: float = _policy.JOB_CALL_SECONDS
    ) -> Message:
        give_up = time.monotonic() + seconds
        method = self._channels.method(name, service="JobService")
        while True:
            metadata = self._channels.metadata()
            try:
                return method(request, metadata=metadata, timeout=seconds)
            except grpc.RpcError as error:
                self._pause_or_raise(error, metadata, give_up)

    def _events(
        self,
        id: str,
        from_start: bool,
        timeout: float | None = None,
        patience: float = _policy.JOB_WATCH_SECONDS,
    ) -> Iterator[Message]:
        """Up to the result, with each warning once."""
        request = pb.WatchJobRequest(id=id, from_start=from_start)
        method = self._channels.method("WatchJob", "unary_stream", service="JobService")
        start = heard = time.monotonic()
        warned = set()
        while True:
            metadata = self._channels.metadata()
            left = None if timeout is None else start + timeout - time.monotonic()
            stream, linked = method(request, metadata=metadata, timeout=left), False
            try:
                for event in (update.event for update in stream):
                    linked = True
                    request.from_start &= not event.HasField("stage")
                    if not event.warning or event.warning not in warned:
                        yield event
                    warned.add(event.warning)
                    if event.HasField("result"):
                        return
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise TimeoutError(f"job {id} has not ended in {timeout} seconds") from None
                heard = time.monotonic() if linked else heard
                try:
                    self._pause_or_raise(error, metadata, heard + patience)
                except UnavailableError as lost:
                    raise UnavailableError(f"{lost}; job {id} goes on") from None
            finally:
                stream.cancel()


def run_remotely(spec: Message, reaching: Mapping[str, Any], progress: Progress | None) -> Report:
    """`reaching` has the keywords that are no part of the spec, and were given."""
    settings = dict(reaching)
    if "devices" in settings:
        raise InvalidArgumentError("devices is for a private daemon, and cannot go with remote")
    if "reconnect_seconds" in settings:
        raise InvalidArgumentError("reconnect_seconds is for a job that runs here, not with remote")
    named = as_texts("server", settings.pop("server", None) or default_address())
    if len(named) != 1 or "," in named[0]:
        raise InvalidArgumentError("a job stays on one host, so give exactly one server")
    request_id = settings.pop("request_id", str(uuid.uuid4()))
    with contextlib.closing(Channels(named[0], 1, Credentials(**settings))) as channels:
        channels.info()
        return Jobs(channels)._run(spec, request_id, progress)
