"""Starting Python by a fork of a server that has done the slow imports, for tests that are not about starting.

Inside `forking()`, `subprocess.Popen([sys.executable, ...])` asks the server. The result is a real child of the caller,
with the descriptors, variables, folder and session that were asked for, so signals and exit statuses work as ever.
"""

import builtins
import contextlib
import ctypes
import fcntl
import gc
import importlib
import inspect
import multiprocessing
import os
import pickle
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from functools import partialmethod
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

ROOT = str(Path(__file__).parent.parent)
ALWAYS = ("torch", "torch._dynamo", "pytest")
# These act when Python starts or torch is imported, so a process that changes one needs a new interpreter.
READ_AT_START = ("LD_", "PYTHON", "MONAI_", "TORCH_LOGS", "TORCH_CPP")
# Tests send these to a whole tree of processes, in which a script's own server is one.
IGNORED = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_PR_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child
_adopting = threading.Lock()


class Request(NamedTuple):
    words: list[str]  # after the interpreter
    env: dict[str, str]
    folder: str
    descriptors: list[int]  # the numbers that those sent with it get in the child
    has_own_session: bool
    open_files: tuple[int, int]


def _set_subreaper(value):
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _start_variables(env):
    return {name: value for name, value in env.items() if name.startswith(READ_AT_START) and name != "PYTHONPATH"}


def _python_path(env):
    return [os.path.abspath(each) for each in env.get("PYTHONPATH", "").split(os.pathsep) if each]


class Client:
    """It talks to a server that descends from this process, since only an ancestor can adopt the server's forks."""

    def __init__(self, connection):
        self._connection, self._variables, self._pid = connection, _start_variables(os.environ), os.getpid()

    def install(self):
        subprocess.Popen._execute_child = partialmethod(_execute_or_fork, self)

    def request(self, call, descriptors):
        """Return None for what a fork cannot stand in for."""
        if os.getpid() != self._pid or not isinstance(call["args"], (list, tuple)):
            return None
        if call["shell"] or call["executable"] or call["preexec_fn"] or call.get("process_group", -1) != -1:
            return None
        program, *words = map(os.fsdecode, call["args"])
        if words[:1] == ["-B"] and sys.dont_write_bytecode:  # as launch passes on PYTHONDONTWRITEBYTECODE
            del words[0]
        if program != sys.executable or not words or not (words[0] in ("-c", "-m") or words[0].endswith(".py")):
            return None
        env = dict(os.environ if call["env"] is None else call["env"])
        is_customized = any(Path(each, "sitecustomize.py").exists() for each in _python_path(env))
        if is_customized or _start_variables(env) != self._variables:
            return None
        folder, open_files = os.path.abspath(call["cwd"] or "."), resource.getrlimit(resource.RLIMIT_NOFILE)
        return Request(words, env, folder, descriptors, call["start_new_session"], open_files)

    def fork(self, request, descriptors):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with _adopting, ours, theirs:
            _set_subreaper(1)  # for this moment only, so that other orphans go where they always do
            try:
                socket.send_fds(self._connection, [pickle.dumps(request)], [theirs.fileno(), *descriptors])
                theirs.close()
                ours.settimeout(120)
                pid = ours.recv(32)
            finally:
                _set_subreaper(0)
        assert pid, "the server of tests/preloaded.py has ended"
        return int(pid)


def _execute_or_fork(process, client, *args):
    """Stand in for `Popen._execute_child`."""
    call = inspect.signature(_execute_child).bind(process, *args).arguments
    streams = [call[name] for name in ("p2cread", "c2pwrite", "errwrite")]
    sources = {number: number if fd == -1 else fd for number, fd in enumerate(streams)}
    sources.update({fd: fd for fd in call["pass_fds"]})
    if (request := client.request(call, list(sources))) is None:
        _execute_child(process, *args)
        return
    process.pid, process._child_created = client.fork(request, list(sources.values())), True
    pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
    process._close_pipe_fds(*(call[name] for name in pipes))


@contextlib.contextmanager
def server(modules):
    """Start a server that has imported torch and these modules. Yield its client, or None where forks cannot work."""
    if sys.platform != "linux":
        yield None
        return
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = {**os.environ, "PYTHONPATH": ROOT, "OMP_NUM_THREADS": "1"}  # a pool of threads does not survive a fork
    env["THP_MEM_ALLOC_ENABLE"] = "1"  # as launch sets it for CPU ranks, and torch reads it only once
    # `serve` returns only in a fork. Its frames are then gone, so no report takes them for the user's code.
    code = f"import tests.preloaded; exec(*tests.preloaded.serve({theirs.fileno()}, {(*ALWAYS, *modules)}))"
    options = {"env": env, "cwd": ROOT, "pass_fds": [theirs.fileno()], "stdin": subprocess.PIPE}
    # Pipes, as a fork's streams mostly are: Python asks once whether a stream can seek.
    options.update(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with ours, theirs, subprocess.Popen([sys.executable, "-c", code], **options) as process:
        try:
            theirs.close()
            assert ours.recv(32) == b"ready", process.stdout.read().decode()
            with forking(client := Client(ours)):  # only its parent learns a process's status
                can_adopt = subprocess.call([sys.executable, "-c", "import os; os._exit(7)"]) == 7
            yield client if can_adopt else None
        finally:
            process.kill()


@contextlib.contextmanager
def forking(client):
    if client is not None:
        client.install()
    try:
        yield
    finally:
        subprocess.Popen._execute_child = _execute_child


def serve(fd, modules):
    """Return, in each new process, the code that it is to run and its globals."""
    set_by_imports = _preload(modules)
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in IGNORED}
    connection = socket.socket(fileno=fd)
    connection.send(b"ready")
    while True:
        request, received = _fork_on_request(connection)
        if "safeddp.launcher.spawn.rank_main" in " ".join(request.words):  # a rank starts no ranks
            own_server = None
            break
        # A script may, so it leaves a copy of itself from before it ran, as its own server.
        own_server, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            connection.close()
            break
        own_server.close()
        for each in received:
            os.close(each)

    free = max(request.descriptors) + 1
    if own_server is not None:
        own_server = socket.socket(fileno=_move(own_server.detach(), free))
    for number, each in zip(request.descriptors, [_move(each, free) for each in received], strict=True):
        os.dup2(each, number)
        os.close(each)
    _take_state(request, set_by_imports)
    if own_server is not None:
        Client(own_server).install()
    for number, handler in handlers.items():
        signal.signal(number, handler)
    return _program(request.words)


def _preload(modules):
    """Return the variables that the imports have set."""
    gc.disable()
    before = dict(os.environ)
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # or an import's is_available() would start the driver
    for name in modules:
        importlib.import_module(name)
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    assert "safeddp" not in sys.modules, "each fork imports safeddp for itself, from its own path"
    gc.freeze()
    sys.stdout.flush()
    return dict(os.environ.items() - before.items())


def _fork_on_request(connection):
    """Return only in a fork, once the client has adopted it. The server ends when its client does."""
    while True:
        message, received, _, _ = socket.recv_fds(connection, 1 << 18, 250)
        if not message:
            os._exit(0)
        reply, *descriptors = received
        adopted, tell_adopted = os.pipe()
        if (parent := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            connection.close()
            os.close(tell_adopted)
            request = pickle.loads(message)
            if request.has_own_session:
                os.setsid()
            os.read(adopted, 1)
            os.write(reply, b"%d" % os.getpid())
            os.close(adopted)
            os.close(reply)
            return request, descriptors
        os.waitpid(parent, 0)
        for each in (*received, adopted, tell_adopted):
            os.close(each)


def _move(fd, lowest):
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(fd)
    return moved


def _take_state(request, set_by_imports):
    """Make anew what a new process would have got from its caller, or at these imports."""
    import numpy as np
    import torch

    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update({**set_by_imports, **request.env})
    sys.path[1:2] = _python_path(request.env)  # in place of the server's
    importlib.invalidate_caches()
    resource.setrlimit(resource.RLIMIT_NOFILE, request.open_files)
    tempfile.tempdir = None
    multiprocessing.process.ORIGINAL_DIR = request.folder
    multiprocessing.current_process().authkey = os.urandom(32)
    torch.set_num_threads(int(request.env.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))
    torch.default_generator.seed()
    np.random.seed()
    if transform := sys.modules.get("monai.transforms.transform"):
        transform.Randomizable.R.seed()
    gc.enable()


def _program(words):
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    main.__builtins__ = builtins
    if words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        return compile(words[1], "<string>", "exec"), vars(main)
    if words[0] == "-m":
        sys.argv, sys.path[0] = ["-m", *words[2:]], os.getcwd()
        return f"import runpy; runpy._run_module_as_main({words[1]!r})", {}
    path = main.__file__ = os.path.abspath(words[0])
    main.__loader__ = SourceFileLoader("__main__", path)
    sys.argv, sys.path[0] = words, os.path.dirname(os.path.realpath(path))
    return compile(Path(path).read_bytes(), path, "exec"), vars(main)
