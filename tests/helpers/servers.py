"""A private PostgreSQL server and a one-node SLURM cluster, on loopback and in a temporary directory."""

import getpass
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from nnunet_meta.utils.environment import override_environment

PROGRAM_PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", *map(str, Path("/usr/lib/postgresql").glob("*/bin"))])


def find_program(name: str) -> str | None:
    return shutil.which(name, path=PROGRAM_PATH)


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def wait_until[Result](
    condition: Callable[[], Result], timeout_seconds: float = 600, interval_seconds: float = 0.2
) -> Result:
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was still false after {timeout_seconds} s")
        time.sleep(interval_seconds)
    return result


class PostgresServer:
    def __init__(self, directory: Path) -> None:
        self.directory, self.port, self.password = directory, find_free_port(), f"p@ss/{secrets.token_hex(8)}"
        self.url = f"postgresql://tuner:{self.password}@127.0.0.1:{self.port}/postgres"
        # PostgreSQL refuses to run as root.
        self._user_options = {"user": "nobody", "cwd": directory} if os.geteuid() == 0 else {}
        (directory / "password").write_text(self.password)
        if self._user_options:
            shutil.chown(directory, "nobody")
        settings = ["--username=tuner", "--auth=scram-sha-256", f"--pwfile={directory}/password", "--no-sync"]
        subprocess.run(
            [find_program("initdb"), directory / "data", *settings],
            check=True,
            capture_output=True,
            **self._user_options,
        )

    def start(self) -> None:
        settings = ["-D", self.directory / "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        with (self.directory / "log").open("a") as log:
            self._process = subprocess.Popen([find_program("postgres"), *settings], stderr=log, **self._user_options)
        command = [find_program("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(self.port)]
        wait_until(lambda: subprocess.call(command) == 0, 60)

    def stop(self) -> None:
        """As in a crash: the next start recovers from its write-ahead log."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()


@contextmanager
def run_postgres() -> Iterator[PostgresServer]:
    with TemporaryDirectory() as directory:
        server = PostgresServer(Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()


SLURM_SETTINGS = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:1
PartitionName=usual Nodes=ALL PriorityTier=1 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def get_slurm_skip_reason() -> str | None:
    if not all(map(find_program, ("munged", "slurmctld", "slurmd", "sbatch"))):
        return "Debian's slurmctld, slurmd, slurm-client and munge are not installed"
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        return "SLURM listens on the address of the host's name, which is not loopback here"
    return None


@contextmanager
def run_slurm() -> Iterator[None]:
    """With two cores and a mock GPU. Jobs of the partition `urgent` pre-empt those of `usual`."""
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        settings = SLURM_SETTINGS.format(
            host=host, user=user, directory=directory, ports=[find_free_port(), find_free_port()]
        )
        (directory / "slurm.conf").write_text(settings)
        (directory / "gres.conf").write_text("Name=gpu File=/dev/null\n")
        (directory / "munge.key").write_bytes(secrets.token_bytes(128))
        stack.enter_context(override_environment(SLURM_CONF=directory / "slurm.conf"))

        def start_daemon(name: str, *arguments: str) -> None:
            log = stack.enter_context((directory / f"{name}.log").open("w"))
            process = stack.enter_context(subprocess.Popen([find_program(name), *arguments], stdout=log, stderr=log))
            stack.callback(process.terminate)

        def query_slurm(*arguments: str) -> str:
            return subprocess.run([*arguments, "--noheader"], capture_output=True, text=True).stdout

        files = [f"--{kind}-file={directory}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start_daemon("munged", "--foreground", "--force", f"--socket={directory}/munge.socket", *files)
        wait_until((directory / "munge.socket").exists, 30)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D")
        try:
            wait_until(lambda: query_slurm("sinfo", "--format=%T").strip() == "idle", 60)
        except TimeoutError:
            raise RuntimeError("".join(path.read_text() for path in directory.glob("*.log"))) from None
        try:
            yield
        finally:
            if jobs := query_slurm("squeue", "--format=%i").split():
                subprocess.run(["scancel", *jobs], check=False)
                wait_until(lambda: not query_slurm("squeue"), 60)
