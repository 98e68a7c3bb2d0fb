"""`tunelet run` with every one of its programs, in a few seconds, and on disks that a test can fill.

The command runs in a process that has done the imports. In it and below it, `python -m` of one of our programs forks
instead of starting an interpreter. Nothing else differs: the launcher, torchrun and the sidecar are the real ones.
"""

import ctypes
import gc
import logging
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

from tests.kit import programs
from tests.kit.local import TUNELET
from tests.kit.parts import need, until

_NAMES = {"tunelet_trainer": "launcher", "tunelet_trainer.torchrun": "torchrun", "tunelet_trainer.worker": "worker"}
_CLONE_NEWNS = 0x20000
_CLONE_NEWUSER = 0x10000000
_execute_child = subprocess.Popen._execute_child

ENDLESS = {"maxSteps": 100_000, "globalBatchSize": 2, "learningRate": 1e-5}
"""The section `training` of a job that runs until something stops it."""


def _become(module, arguments):
    """Runs a module as a new interpreter would, and never returns."""
    from tunelet_pod import signals

    code = 1
    try:
        signals._PARENT = os.getppid()
        signals._signals.clear()
        logging.root.handlers.clear()
        warnings.filterwarnings("ignore", ".* found in sys.modules after import")
        sys.argv = [module, *arguments]
        runpy.run_module(module, run_name="__main__")
        code = 0
    except SystemExit as done:
        code = done.code if isinstance(done.code, int) else 1
        if isinstance(done.code, str):
            print(done.code, file=sys.stderr)
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def _fork_child(popen, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
    """Replaces the part of `Popen` that forks and executes."""
    words = [word for word in command if word != "-u"]
    if words[:2] != [sys.executable, "-m"]:
        _execute_child(popen, command, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest)
        return
    stdin = rest[3]
    stdout = rest[6]
    stderr = rest[8]
    new_session = rest[14]
    ready, closed_when_ready = os.pipe()
    pid = os.fork()
    if pid:
        os.close(closed_when_ready)
        os.read(ready, 1)  # As after exec, the child has its own signal handlers and session by now.
        os.close(ready)
        popen.pid = pid
        popen._child_created = True
        popen._close_pipe_fds(*rest[3:9])
        return
    gc.freeze()  # The parent's objects must not close descriptors whose numbers are about to be used again.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
    if new_session:
        os.setsid()
    for target, source in ((0, stdin), (1, stdout), (2, stderr)):
        if source != -1:
            os.dup2(source, target)
    os.chdir(cwd or ".")
    programs.set_environment(env)
    name = _NAMES.get(words[2]) or words[3]
    Path("/proc/self/comm").write_text(f"{name} {env['TUNELET_NODE']}")
    os.closerange(3, 1024)
    _become(words[2], words[3:])


def _mount(disks):
    """Mounts a tmpfs with the given options on each folder, for this process and its children alone."""
    user = os.getuid()
    group = os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWUSER | _CLONE_NEWNS):
        raise OSError(ctypes.get_errno(), "unshare")
    for file, text in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
        Path("/proc/self", file).write_text(text)
    for folder, options in disks.items():
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", folder], check=True)


def _command(arguments, log, stdout, environment, disks, before, cold):
    os.setsid()
    programs.set_environment(environment)
    tempfile.tempdir = None
    for descriptor, path in ((1, stdout), (2, log)):
        with path.open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    if disks:
        _mount(disks)
    programs.choose_matmuls()
    if before:
        before()
    if cold:
        os.execv(TUNELET, [TUNELET, *arguments])
    subprocess.Popen._execute_child = _fork_child
    _become("tunelet_cli", arguments)


@cache
def _can_mount():
    probe = ["unshare", "-rm", "mount", "-t", "tmpfs", "tmpfs", tempfile.gettempdir()]
    with suppress(FileNotFoundError):
        return subprocess.run(probe, capture_output=True).returncode == 0
    return False


class Run:
    """One `tunelet run` of a job manifest. Its work directories are in `tmp`, beside the manifest.

    `disks` mounts a tmpfs on folders beside the manifest, as in `{"tmp": "size=1m"}`. `before` is called in the
    command's process, so all programs inherit what it does. With `cold`, the command and its programs start new
    interpreters after all. `bitsandbytes` makes that library importable, and `cpu` hides the GPUs.
    """

    def __init__(self, job, disks=None, before=None, *, environment=None, cold=False, bitsandbytes=False, cpu=True):
        need(not disks or _can_mount(), "user namespaces, to mount a tmpfs")
        self._folder = job.parent
        disks = {job.parent / name: options for name, options in (disks or {}).items()}
        for folder in (job.parent / "tmp", *disks):
            folder.mkdir(exist_ok=True)
        number = len(list(job.parent.glob("log-*")))
        self._log = job.parent / f"log-{number}"
        self._stdout = job.parent / f"stdout-{number}"
        self._log.touch()
        environment = dict(environment or os.environ) | {"TMPDIR": str(job.parent / "tmp"), "OMP_NUM_THREADS": "1"}
        words = ["run", str(job)]
        if cpu:
            words.append("--cpu")
        arguments = (words, self._log, self._stdout, environment, disks, before, cold)
        self.process = programs.fork_context(bitsandbytes).Process(target=_command, args=arguments, daemon=True)
        self.process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                child.kill()
        self.process.kill()
        self.process.join()

    @property
    def log(self):
        """The standard error so far, into which the command relays all that its programs write."""
        return self._log.read_bytes().decode(errors="replace")

    @property
    def stdout(self):
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def last_step(self):
        """The last step that it has trained, or 0."""
        return max(map(int, re.findall(r" step (\d+)/", self.log)), default=0)

    def children(self):
        """Returns all processes below the command."""
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def program(self, name, node=0):
        """Returns the living `stage`, `sidecar`, `launcher`, `torchrun` or `worker` of a pod, or None."""
        for child in self.children():
            with suppress(psutil.NoSuchProcess):
                if child.name() == f"{name} {node}" and child.status() != psutil.STATUS_ZOMBIE:
                    return child
        return None

    def inside(self, name):
        """Returns a path beside the manifest as the command sees it, with its mounts."""
        return Path(f"/proc/{self.process.pid}/root{self._folder}", name)

    def fill(self, disk, spare=0):
        """Writes a file that leaves `spare` bytes of one of the `disks` free, and returns it."""
        filler = self.inside(disk) / "filler"
        assert os.statvfs(filler.parent).f_fsid != os.statvfs(self._folder).f_fsid, "only a tmpfs may be filled"
        with filler.open("ab", buffering=0) as file:
            with suppress(OSError):
                while True:
                    file.write(bytes(2**20))
            file.truncate(max(0, file.tell() - spare))
        return filler

    def wait_for(self, text, seconds=120):
        """Waits until the log holds the text."""
        until(lambda: not self.process.is_alive() or text in self.log, text, seconds, pause=0.02)
        assert text in self.log, self.log

    def assert_fails_with(self, reason, seconds=120):
        code = self.wait(seconds)
        assert self.log.splitlines()[-1].startswith(f"error: {reason}: "), self.log
        assert "Traceback" not in self.log, self.log
        assert code == 1

    def wait(self, seconds=120):
        """Waits for the command to end, and returns its exit code."""
        self.process.join(seconds)
        assert self.process.exitcode is not None, f"still running after {seconds} s:\n{self.log}"
        return self.process.exitcode


def run_job(job, code=0, **options):
    """Returns the finished `Run`, and asserts that it ended with `code` and without a traceback."""
    with Run(job, **options) as run:
        assert run.wait(600) == code, run.log
    assert "Traceback" not in run.log, run.log
    return run
