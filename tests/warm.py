"""A script in a real process of its own, forked from one that has imported torch: that spares each two seconds."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from pathlib import Path

SLOW_PARTS = ["torch._dynamo", "torch.distributed.run", "torch.distributed.fsdp"]
CAN_FORK = sys.platform != "win32"
CONTEXT = multiprocessing.get_context("forkserver" if CAN_FORK else "spawn")
CONTEXT.set_forkserver_preload(["torch", "numpy", "yaml", "filelock", "tqdm", *SLOW_PARTS])
ROOT = Path(__file__).parent.parent


def as_main(arguments, folder, environment, out, err, largest_file):
    """The arguments are Python's: a script, or -m and a module that runs one."""
    script = next(argument for argument in arguments if argument.endswith(".py"))
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, path in ((1, out), (2, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    if largest_file:  # stands in for a full disk
        import resource

        sys.dont_write_bytecode = True  # Python would leave a cut .pyc
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
    others = [path for path in sys.path if Path(path) not in (ROOT, ROOT / "tests")]
    sys.path[:] = [str(Path(script).absolute().parent), environment["PYTHONPATH"], *others]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(script, run_name="__main__")


class Warm:
    """As much of Popen as the tests use."""

    def __init__(self, arguments, environment, log, largest_file):
        self.out = log.with_suffix(".out")
        self.process = CONTEXT.Process(
            target=as_main, args=(arguments, os.getcwd(), environment, self.out, log, largest_file)
        )
        self.process.start()
        self.pid, self.kill, self.terminate = self.process.pid, self.process.kill, self.process.terminate

    @property
    def returncode(self):
        return self.process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self.pid, number)

    def communicate(self, timeout):
        self.process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a script", timeout)
        return self.out.read_text("utf-8"), None
