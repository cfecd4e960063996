"""Namespaces, cgroups and a folder that end with a command, however that ends."""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

_UNSHARE = ("unshare", "--mount", "--cgroup", "--ipc", "--uts", "--pid", "--fork", "--mount-proc")
_CGROUPS = Path("/sys/fs/cgroup")
_CLONE_NEWNET = 0x40000000
_CPU_SHARES = 8 * 1024  # by default a whole cgroup weighs as much as one process beside it


def shell(script, *arguments):
    subprocess.run(["sh", "-ec", script, "-", *map(str, arguments)], check=True)


def folder_of(name):
    return Path(tempfile.gettempdir(), f"splitserve-cluster-{name}")


def obstacle():
    """Why this machine allows no sandbox, if it does not."""
    if not Path("/proc/self/cgroup").exists():
        return "it needs Linux"
    if os.geteuid():
        return "it needs root"
    if not shutil.which("unshare"):
        return "unshare is not on PATH"
    trial = subprocess.run([*_UNSHARE, "--net", "true"], capture_output=True, text=True)
    if trial.returncode:
        return f"it needs namespaces ({trial.stderr.strip()})"
    if "overlay" not in Path("/proc/filesystems").read_text():
        return "it needs the overlay file system"
    if not Path("/proc/sys/net/bridge").exists():
        return "it needs the kernel module br_netfilter"
    if not all(os.access(parent, os.W_OK) for parent in _parent_cgroups()):
        return "it needs to make cgroups"
    return None


def run(folder, command):
    """Runs the command as process 1 of the sandbox, and gives its exit status."""
    folder.mkdir(0o700)
    cgroups = [parent / f"splitserve-{os.getpid()}" for parent in _parent_cgroups()]

    def join_cgroups():
        for cgroup in cgroups:
            (cgroup / "cgroup.procs").write_text("0")

    with _afterwards(lambda: _remove(folder, cgroups)):
        for cgroup in cgroups:
            _make_cgroup(cgroup)
        signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the command too
        (folder / "tmp").mkdir()
        environment = os.environ | {"TMPDIR": f"{folder}/tmp"}
        process = subprocess.Popen([*_UNSHARE, *command], env=environment, preexec_fn=join_cgroups)
        (folder / "pid").write_text(str(process.pid))
        return process.wait()


def first_process(folder):
    """The id that the sandbox's process 1 has outside it."""
    return psutil.Process(int((folder / "pid").read_text())).children()[0].pid


def divert_writes(folder):
    """Inside: what programs write to their fixed paths goes to the folder."""
    resolver = Path("/etc/resolv.conf").resolve()
    settings = resolver.read_text() if resolver.exists() else ""
    shell(
        """
        mount --make-rshared /
        mount -t tmpfs tmpfs /run
        for path in /var/lib /var/log /var/tmp; do
            layer=$1/overlays$path
            mkdir -p "$layer/upper" "$layer/work"
            options="lowerdir=$path,upperdir=$layer/upper,workdir=$layer/work"
            mount -t overlay -o "$options" overlay $path
        done
        """,
        folder,
    )
    if resolver.is_relative_to("/run"):
        resolver.parent.mkdir(parents=True, exist_ok=True)
        resolver.write_text(settings)


def leave_network():
    """Inside: from here on there is only loopback, and /sys has only the sandbox's cgroups."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "cannot make a network namespace")
    hierarchies = _v1_hierarchies()
    shell("umount --lazy /sys; mount -t sysfs sysfs /sys; ip link set lo up")
    if hierarchies:
        shell('mount -t tmpfs tmpfs "$1"', _CGROUPS)
        for name in hierarchies:
            shell('mkdir "$2"; mount -t cgroup -o "$1" cgroup "$2"', name, _CGROUPS / name)
        return
    # In version 2, a cgroup that has processes cannot give its children controllers.
    shell(
        """
        mount -t cgroup2 cgroup2 "$1"; cd "$1"; mkdir node
        for pid in $(cat cgroup.procs); do echo $pid > node/cgroup.procs 2>/dev/null || true; done
        for name in $(cat cgroup.controllers); do echo +$name > cgroup.subtree_control; done
        """,
        _CGROUPS,
    )


def _v1_hierarchies():
    """This process's cgroup, by the controllers of each hierarchy."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {name: path for _, name, path in rows if name and not name.startswith("name=")}


def _parent_cgroups():
    parents = [_CGROUPS / name / path.lstrip("/") for name, path in _v1_hierarchies().items()]
    return parents or [_CGROUPS]


def _make_cgroup(cgroup):
    cgroup.mkdir()
    if (cgroup / "tasks").exists():  # version 1
        for name in ("cpuset.cpus", "cpuset.mems"):
            if (cgroup / name).exists():
                (cgroup / name).write_text((cgroup.parent / name).read_text())
        if (cgroup / "cpu.shares").exists():
            (cgroup / "cpu.shares").write_text(str(_CPU_SHARES))


@contextlib.contextmanager
def _afterwards(action):
    """A process in a session of its own runs the action, even if this one is killed."""
    ended, alive = os.pipe()
    if not (pid := os.fork()):
        try:
            os.setsid()
            os.close(alive)
            os.read(ended, 1)
            action()
        finally:
            os._exit(0)
    try:
        yield
    finally:
        os.close(alive)
        os.waitpid(pid, 0)


def _remove(folder, cgroups):
    """The namespaces, and with them the mounts, end with their last process."""
    while any(cgroup.exists() for cgroup in cgroups):
        for cgroup in cgroups:
            for path, _, _ in os.walk(cgroup, topdown=False):
                with contextlib.suppress(OSError):
                    for pid in Path(path, "cgroup.procs").read_text().split():
                        os.kill(int(pid), signal.SIGKILL)
                    os.rmdir(path)
        time.sleep(0.1)
    shutil.rmtree(folder)
