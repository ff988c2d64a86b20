"""Starts Python programs by forking a process that has already imported Tercet and its libraries.

Those imports take seconds, which is most of what a test's server or worker costs. A forked program
is a real process with its own arguments, environment, descriptors and signals. A test of start-up
itself should use `subprocess`, as should one that sets a variable that is read during the imports.
"""

import atexit
import fcntl
import gc
import importlib
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import SimpleNamespace

import pytest

import tests.support.launch
from tests.triton_interpreter import speed_up_interpreter

_PRELOADED = [
    # First, as in a real start: its settings take long to import once many modules are loaded.
    "tercet_server",
    "tercet_engine.assembly",
    "tercet_engine.distributed.rank",
    "tercet_engine.loading.description",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    "llguidance",
]
_lock = threading.Lock()


class Process:
    """Stands in for `subprocess.Popen`, to run `python [-P] {-m MODULE | SCRIPT} ARGUMENTS`."""

    def __init__(
        self,
        args,
        *,
        stdin=subprocess.DEVNULL,
        stdout=1,
        stderr=2,
        pass_fds=(),
        env=None,
        cwd=None,
        start_new_session=False,
    ):
        assert (args[0], stdin) == (sys.executable, subprocess.DEVNULL)
        self.args, self.returncode = [*map(str, args)], None
        files = {1: stdout, 2: stderr} | {number: number for number in pass_fds}
        program = self.args[1:], dict(env or os.environ), cwd or Path.cwd(), start_new_session
        with _lock:
            server = _fork_server()
            server.send(("start", (list(files), program)))
            for file in files.values():
                send_handle(server, file if isinstance(file, int) else file.fileno(), None)
            self.pid = server.recv()

    def poll(self):
        """As with `Popen`, a process that has ended is a zombie until this is called."""
        with _lock:
            if self.returncode is None:
                server = _fork_server()
                server.send(("poll", self.pid))
                self.returncode = server.recv()
        return self.returncode

    def wait(self, timeout=float("inf")):
        give_up = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > give_up:
                raise subprocess.TimeoutExpired(self.args, timeout)
            time.sleep(0.005)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


@contextmanager
def forks_in(*modules):
    """Inside the block, these modules get a `Process` when they call `subprocess.Popen`."""
    _fork_server()  # now, as its imports would otherwise block an event loop
    stand_in = SimpleNamespace(**vars(subprocess) | {"Popen": Process})
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in modules:
            monkeypatch.setattr(module, "subprocess", stand_in)
        yield


@contextmanager
def launch(*arguments, **options):
    """As `tests.support.launch.launch`, with a forked server."""
    with ExitStack() as stack:
        with forks_in(tests.support.launch):
            server = stack.enter_context(tests.support.launch.launch(*arguments, **options))
        yield server


def output_of(*arguments, **options):
    """What `python ARGUMENTS` prints. It must succeed."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = Process([sys.executable, *arguments], stdout=output, stderr=errors, **options)
        try:
            status = process.wait()
        finally:
            tests.support.launch.kill_tree(process)
        output.seek(0)
        errors.seek(0)
        assert status == 0, output.read() + errors.read()
        return output.read()


@cache
def _fork_server():
    """The connection to the process that forks. It exits when this process does."""
    ours, theirs = Pipe()
    with theirs:
        server = subprocess.Popen(
            [sys.executable, "-m", __name__, str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            cwd=Path(__file__).parent.parent,
        )
    atexit.register(tests.support.launch.kill_tree, server)
    assert ours.recv() == "ready"
    return ours


def _serve(tests):
    """Returns only in a forked process, with the program that it is to run."""
    gc.disable()  # collections would only slow the imports
    for module in _PRELOADED:
        importlib.import_module(module)
    speed_up_interpreter()
    gc.freeze()
    gc.enable()
    tests.send("ready")
    while True:
        try:
            request, argument = tests.recv()
        except EOFError:
            os._exit(0)
        if request == "poll":
            ended, status = os.waitpid(argument, os.WNOHANG)
            tests.send(os.waitstatus_to_exitcode(status) if ended else None)
            continue
        numbers, program = argument
        received = [recv_handle(tests) for _ in numbers]
        if not (pid := os.fork()):
            tests.close()
            _renumber(received, numbers)
            return program
        for descriptor in received:
            os.close(descriptor)
        tests.send(pid)


def _renumber(descriptors, numbers):
    # First out of the way, as a descriptor may have the number that another is to get.
    moved = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _execute(arguments, environment, folder, new_session):
    if new_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if arguments[0] == "-P":
        del arguments[0], sys.path[0]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _execute(*_serve(Connection(int(sys.argv[1]))))
