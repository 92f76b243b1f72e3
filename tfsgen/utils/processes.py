"""Shortens commands whose time goes to Python, which traces and converts graphs on one core."""

import atexit
import gc
import io
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from multiprocessing.connection import Connection
from typing import Any

_ALLOCATIONS_PER_COLLECTION = 500_000


def reduce_garbage_collection() -> None:
    """Makes this process collect garbage rarely, and not at exit.

    Importing and tracing create millions of long-lived objects, which each collection traverses.
    """
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    atexit.register(gc.freeze)


@contextmanager
def run_in_subprocess[Result](function: Callable[[], Result]) -> Iterator[Callable[[], Result]]:
    """Calls a function in a subprocess while the block runs. Leaving the block kills it.

    The subprocess imports the main script again, so only a command may use this.

    Args:
        function: It and its result must be picklable.

    Yields:
        A function that waits for the result. It prints the subprocess's output to standard error,
        and raises its exception, or `ChildProcessError` if the subprocess was killed.
    """
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_call_and_send, args=(pickle.dumps(function), sender))
    with sender:
        process.start()

    def wait_for_result() -> Result:
        try:
            result, output = response.result()
        except EOFError as error:
            raise ChildProcessError(
                "A subprocess was killed, possibly for lack of memory."
            ) from error
        sys.stderr.write(output)
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[no-any-return]

    # A thread receives the response at once, so that the subprocess can exit and free its memory.
    with receiver, ThreadPoolExecutor(1) as executor:
        response = executor.submit(receiver.recv)
        try:
            yield wait_for_result
        finally:
            process.kill()  # The next command removes any temporary directory that this leaves.
            process.join()


def _call_and_send(pickled_function: bytes, sender: Connection) -> None:
    reduce_garbage_collection()
    with redirect_stderr(output := io.StringIO()), redirect_stdout(output):
        try:
            result: Any = pickle.loads(pickled_function)()
        except Exception as error:
            result = error
    sender.send((result, output.getvalue()))
