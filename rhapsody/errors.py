"""The errors that users catch."""


class RhapsodyError(Exception):
    """The base of Rhapsody's own errors."""


class SpecError(RhapsodyError, ValueError):
    """A request is malformed, or can never fit."""


class TaskFailed(RhapsodyError):
    """A task ended without a result or an exception of its own.

    `reason` is one of `exit`, `signal`, `timeout`, `launch`, `serialization`, `output`, `node_lost`, `hang`,
    `deadlock`, `walltime` and `shutdown`. `returncode` is the exit code, or minus the signal's number,
    where there is one.
    """

    def __init__(self, message: str, reason: str = "exit", returncode: int | None = None) -> None:
        super().__init__(message)
        self.reason = reason
        self.returncode = returncode


class DependencyFailed(RhapsodyError):
    """A task did not run, because one that it depends on failed or was cancelled."""


class ServiceUnavailable(RhapsodyError):
    """The service named `service` has failed, was stopped or does not exist."""

    def __init__(self, message: str, service: str = "") -> None:
        super().__init__(message)
        self.service = service
