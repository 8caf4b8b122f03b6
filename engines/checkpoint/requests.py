"""Calls to an object store's fsspec driver. Each has a deadline, and is repeated for as long as an outage may last.

The drivers' own retries end after a few seconds, and s3fs waits without limit for the answer to an upload.
"""

import collections
import contextlib
import errno
import inspect
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import Any, ClassVar, TypeVar

T = TypeVar("T")
R = TypeVar("R")

#: How many requests of one rank are on their way at a time. Each holds its bytes in memory.
REQUESTS = 3
_SLOWEST_BYTES_PER_SECOND = 2**20
_BUSY_STATUSES = (408, 409, 429, 500, 502, 503, 504)
# By name, so that no driver is imported: Python's, aiohttp's, botocore's and Azure's.
_LOST_CONNECTIONS = {
    *("ConnectionError", "TimeoutError", "gaierror", "ClientConnectionError", "ClientPayloadError"),
    *("HTTPClientError", "IncompleteReadError", "ServiceRequestError", "ServiceResponseError"),
}
_NUMBERS = {FileNotFoundError: errno.ENOENT, PermissionError: errno.EACCES, NotADirectoryError: errno.ENOTDIR}


class Connection:
    """The requests of one save or load. They share one deadline, which runs from the start of an outage."""

    #: The `timeout` of the process's latest engine, for the files that hosts read and write beside it.
    timeout: ClassVar[float] = 60.0

    def __init__(self, driver: Any, timeout: float | None = None) -> None:
        # The last tenth is for telling the other ranks, which wait no longer than the timeout.
        self.driver, self._patience = driver, 0.9 * (timeout or self.timeout)
        self._failing_since: float | None = None
        self._lock = threading.Lock()

    def call(self, url: str, method: str, *args: Any, size: int = 0, **kwargs: Any) -> Any:
        """`size` is that of the bytes that travel. Any failure is an `OSError` that names `url`."""
        import tenacity

        began = time.monotonic()

        def waited() -> float:
            return time.monotonic() - min(self._failing_since or began, began)

        def attempt() -> Any:
            # A connection that has stalled is given up early, and a slow store gets more time at each attempt.
            seconds = max(waited(), min(max(self._patience / 3, 5), 15))
            left = max(self._patience - waited(), min(self._patience / 20, 5))
            return self._request(method, args, kwargs, min(seconds, left) + size / _SLOWEST_BYTES_PER_SECOND)

        def note_outage(state: Any) -> None:
            with self._lock:
                is_new, self._failing_since = self._failing_since is None, self._failing_since or began
            if is_new:
                warnings.warn(
                    f"The store of {url} is unavailable ({_text(state.outcome.exception())}). "
                    f"Trying again for up to {self._patience:.0f} s.",
                    stacklevel=1,
                )

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(_is_outage),
            wait=tenacity.wait_random_exponential(0.2, min(self._patience / 20, 10)),
            stop=lambda _: waited() >= self._patience,
            after=note_outage,
            reraise=True,
        )
        try:
            result = retrying(attempt)
        except Exception as error:  # each driver has its own, and its `OSError`s seldom have a number
            if _is_outage(error):
                text = f"The store was unavailable for {waited():.0f} s ({_text(error)})"
                raise OSError(errno.ETIMEDOUT, text, url) from error
            self._failing_since = None
            number = next((number for kind, number in _NUMBERS.items() if isinstance(error, kind)), errno.EIO)
            raise OSError(number, _text(error), url) from error
        self._failing_since = None
        return result

    def overlapped(self, request: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """As `map`, a few at a time."""
        most = REQUESTS if self.driver.async_impl else 1  # the other drivers are not made for threads
        started: collections.deque[Future[R]] = collections.deque()
        try:
            for item in items:
                started.append(_in_thread(request, item))
                del item
                if len(started) == most:
                    yield started.popleft().result()
            while started:
                yield started.popleft().result()
        except Exception:  # Ctrl-C does not wait
            wait(started)  # so that no upload arrives after the cleanup
            raise

    def _request(self, method: str, args: Any, kwargs: dict[str, Any], seconds: float) -> Any:
        from fsspec.asyn import sync

        self.driver.invalidate_cache()  # other ranks and jobs write too
        if inspect.iscoroutinefunction(coroutine := getattr(self.driver, f"_{method}", None)):
            return sync(self.driver.loop, coroutine, *args, timeout=seconds, **kwargs)
        return _in_thread(getattr(self.driver, method), *args, **kwargs).result(seconds)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind a driver's error, where botocore, gcsfs, Azure and aiohttp keep it."""
    for cause in _causes(error):
        with contextlib.suppress(AttributeError, LookupError, TypeError):
            return cause.response["ResponseMetadata"]["HTTPStatusCode"]  # type: ignore[attr-defined]
        for name in ("status", "status_code", "code"):
            if isinstance(status := getattr(cause, name, None), int):
                return status
    return None


def _is_outage(error: BaseException) -> bool:
    kinds = {kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__}
    return "SSLError" not in kinds if kinds & _LOST_CONNECTIONS else status_of(error) in _BUSY_STATUSES


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _text(error: BaseException) -> str:
    text = getattr(error, "strerror", None) or (str(error) and f"{type(error).__name__}: {error}")
    return text.rstrip(".") or ("no answer" if isinstance(error, TimeoutError) else type(error).__name__)


def _in_thread(function: Callable[..., R], *args: Any, **kwargs: Any) -> Future[R]:
    """Unlike an executor's threads, this one does not keep the program from ending."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="shardwise-store", daemon=True).start()
    return future
