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
import resource
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from pathlib import Path
from types import GenericAlias, SimpleNamespace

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

    __class_getitem__ = classmethod(GenericAlias)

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
        max_descriptors=None,
        text=False,
        errors=None,
    ):
        """`max_descriptors` is a soft limit and a hard one. Only `stdout` may be a pipe."""
        assert args[0] == sys.executable
        self.args, self.returncode = [*map(str, args)], None
        program = self.args[1:], dict(env or os.environ), cwd or Path.cwd()
        program += start_new_session, max_descriptors
        with _lock, ExitStack() as theirs:
            self.stdout, null = None, theirs.enter_context(Path(os.devnull).open("r+b"))
            if stdout == subprocess.PIPE:
                reader, stdout = os.pipe()
                theirs.callback(os.close, stdout)
                self.stdout = os.fdopen(reader, "r" if text else "rb", errors=errors)
            special = {subprocess.DEVNULL: null, subprocess.STDOUT: stdout}
            files = {n: special.get(file, file) for n, file in enumerate([stdin, stdout, stderr])}
            files |= {number: number for number in pass_fds}
            server = _fork_server()
            server.send(("start", (list(files), program)))
            for file in files.values():
                send_handle(server, file if isinstance(file, int) else file.fileno(), None)
            self.pid = server.recv()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.stdout:
            self.stdout.close()
        self.wait()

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


def stand_in(popen=Process):
    """For the module `subprocess`."""
    _fork_server()  # now, as its imports would otherwise block an event loop
    return SimpleNamespace(**vars(subprocess) | {"Popen": popen})


@contextmanager
def forks_in(*modules, **options):
    """Inside the block, these modules get a `Process` when they call `subprocess.Popen`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for module in modules:
            monkeypatch.setattr(module, "subprocess", stand_in(partial(Process, **options)))
        yield


@contextmanager
def launch(*arguments, max_descriptors=None, **options):
    """As `tests.support.launch.launch`, with a forked server."""
    with ExitStack() as stack:
        with forks_in(tests.support.launch, max_descriptors=max_descriptors):
            server = stack.enter_context(tests.support.launch.launch(*arguments, **options))
        yield server


def run(command, input="", **options):
    """As `subprocess.run`, with `capture_output` and `text`."""
    file = partial(tempfile.TemporaryFile, "w+")
    with file() as given, file() as output, file() as errors:
        given.write(input)
        given.seek(0)
        process = Process(command, stdin=given, stdout=output, stderr=errors, **options)
        try:
            status = process.wait()
        finally:
            tests.support.launch.kill_tree(process)
        output.seek(0)
        errors.seek(0)
        return subprocess.CompletedProcess(command, status, output.read(), errors.read())


def output_of(*arguments, **options):
    """What `python ARGUMENTS` prints. It must succeed."""
    done = run([sys.executable, *arguments], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
    importlib.import_module("tests.threads").spare_threads()  # only now, as it imports torch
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


def _execute(arguments, environment, folder, new_session, max_descriptors):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's is ignored
    if max_descriptors:
        resource.setrlimit(resource.RLIMIT_NOFILE, max_descriptors)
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
