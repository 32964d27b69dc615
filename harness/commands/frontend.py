"""What a command needs from its caller: where to print, and how to run its event loop."""

import asyncio
import io
import signal
import sys
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from rich.console import Console

from harness.reports.terminal import make_console


class TerminalFrontend:
    """For the CLI, which owns its process."""

    writes_reports = True

    def __init__(self) -> None:
        self.console = make_console()

    def print_server_output(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """The first SIGINT, SIGTERM or SIGHUP cancels `coroutine`, which can then clean up."""

        async def supervise() -> T:
            task, loop = asyncio.create_task(coroutine), asyncio.get_running_loop()
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if signal.getsignal(number) != signal.SIG_IGN:
                    loop.add_signal_handler(number, lambda: task.cancelling() or task.cancel())
            return await task

        try:
            return asyncio.run(supervise())
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None


class LibraryFrontend:
    """For `harness.api`: prints nothing and installs no signal handler."""

    def __init__(self, *, writes_reports: bool) -> None:
        self.writes_reports = writes_reports
        self.console = Console(file=io.StringIO(), quiet=True, force_interactive=False)

    def print_server_output(self, text: str) -> None:
        pass

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Ctrl-C cancels `coroutine`, waits for it to clean up, and then propagates.

        The loop has its own thread, because a load run may lower that thread's priority for good.
        """
        loop = asyncio.new_event_loop()
        task = loop.create_task(coroutine)
        with ThreadPoolExecutor(1) as executor:
            try:
                return executor.submit(
                    asyncio.run, _await(task), loop_factory=lambda: loop
                ).result()
            finally:
                with suppress(RuntimeError):  # the loop has finished and is closed
                    loop.call_soon_threadsafe(task.cancel)


async def _await[T](task: asyncio.Task[T]) -> T:
    return await task


type Frontend = TerminalFrontend | LibraryFrontend
