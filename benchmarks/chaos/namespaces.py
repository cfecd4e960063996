"""Network namespaces that stand for machines, joined by a bridge, and cuts between them.

They have no names and no way out, and end with their processes. The real network is untouched.
"""

import contextlib
import ctypes
import itertools
import json
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from splitserve.core.errors import SplitserveError, StartupError

CLIENTS_HOST = "10.77.0.1"  # this process, on the bridge itself
_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_PROGRAMS = ("ip", "nft", "nsenter", "taskset", "unshare", "redis-server")
_numbers, _tables = itertools.count(2), itertools.count()


def leave_the_machines_network() -> None:
    """Moves this process, which must have one thread, to a namespace with only the bridge."""
    os.environ["PATH"] += ":/usr/sbin:/sbin"
    if missing := [name for name in _PROGRAMS if not shutil.which(name)]:
        raise StartupError(f"the chaos run needs these programs on PATH: {', '.join(missing)}")
    unshare, user, group = ctypes.CDLL(None, use_errno=True).unshare, os.geteuid(), os.getegid()
    if unshare(_CLONE_NEWNET):
        try:
            if unshare(_CLONE_NEWUSER | _CLONE_NEWNET):
                raise OSError(0, os.strerror(ctypes.get_errno()))
            maps = {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}
            for name, text in maps.items():
                Path("/proc/self", name).write_text(text)
        except OSError as error:
            raise StartupError(
                f"cannot make a network namespace ({error.strerror}): run this as root, or allow "
                "unprivileged user namespaces"
            ) from None
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ["HF_HUB_OFFLINE"] = "1"
    _ip([], "link add name hub type bridge", *_bring_up("hub", CLIENTS_HOST))


@dataclass
class Cut:
    packets: int = 0  # that it stopped; known once it has healed


@dataclass(frozen=True)
class Machine:
    host: str
    prefix: Sequence[str]  # runs a command there
    link: str  # the bridge's end of its cable

    @contextlib.contextmanager
    def cut(self, hosts: Sequence[str], ports: Sequence[int] = (), *, reset: bool) -> Iterator[Cut]:
        """Stops what passes between those hosts and this machine, or only these ports of it.

        Packets are dropped both ways, or with `reset` are refused as they arrive.
        """
        others, own = ", ".join(hosts), ", ".join(map(str, ports)) or "1-65535"
        verdict = "reject with tcp reset" if reset else "drop"
        rules = {"input": f"ip saddr {{ {others} }} tcp dport {{ {own} }} counter {verdict}"}
        if not reset:
            rules["output"] = f"ip daddr {{ {others} }} tcp sport {{ {own} }} counter drop"
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {rule}; }}; "
            for hook, rule in rules.items()
        )
        table, cut = f"table ip cut{next(_tables)}", Cut()
        _run([*self.prefix, "nft", f"{table} {{ {chains}}}"])
        try:
            yield cut
        finally:
            listed = json.loads(_run([*self.prefix, "nft", "--json", f"list {table}"]))["nftables"]
            _run([*self.prefix, "nft", f"delete {table}"])
            terms = (term for entry in listed for term in entry.get("rule", {}).get("expr", ()))
            cut.packets = sum(term["counter"]["packets"] for term in terms if "counter" in term)

    @contextlib.contextmanager
    def unplugged(self) -> Iterator[None]:
        _ip([], f"link set dev {self.link} down")
        try:
            yield
        finally:
            _ip([], f"link set dev {self.link} up")


@contextlib.contextmanager
def new_machine() -> Iterator[Machine]:
    """Its namespace lasts while `cat` waits for input, so no longer than this process does."""
    command, pipe = ["unshare", "--net", "sh", "-c", "echo; exec cat"], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as holder:
        if not (holder.stdout and holder.stdout.readline()):
            raise StartupError("unshare could not make a network namespace")
        number, prefix = next(_numbers), ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        machine = Machine(f"10.77.0.{number}", prefix, f"cable{number}")
        _ip(
            [],
            f"link add name {machine.link} type veth peer name eth0 netns {holder.pid}",
            f"link set dev {machine.link} master hub up",
        )
        _ip(prefix, *_bring_up("eth0", machine.host))
        yield machine


def _bring_up(device: str, host: str) -> list[str]:
    return [f"addr add {host}/24 dev {device}", f"link set dev {device} up", "link set dev lo up"]


def _ip(prefix: Sequence[str], *commands: str) -> None:
    _run([*prefix, "ip", "-batch", "-"], "\n".join(commands))


def _run(command: Sequence[str], given: str = "") -> str:
    done = subprocess.run(command, input=given, capture_output=True, text=True)
    if done.returncode:
        raise SplitserveError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
