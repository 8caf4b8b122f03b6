"""Finishes a save in a thread while training goes on."""

import threading
import warnings
from collections.abc import Callable


class BackgroundSave:
    """What `engine.save(..., background=True)` returns."""

    def __init__(self, finish: Callable[[], None]) -> None:
        self._failure: Exception | None = None
        # Not a daemon, so a program that ends without waiting still gets its checkpoint.
        self._thread = threading.Thread(target=self._run, args=(finish,), name="shardwise-save")
        self._thread.start()

    def done(self) -> bool:
        """Whether `wait` would return or raise at once."""
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return when the checkpoint is on the disk, or raise why it is not, once. Needs no other rank."""
        self._thread.join()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def _run(self, finish: Callable[[], None]) -> None:
        try:
            finish()
        except Exception as error:
            self._failure = error
            # The next save may be hours away, or never come.
            warnings.warn(f"A background save has failed. {error}", stacklevel=1)
