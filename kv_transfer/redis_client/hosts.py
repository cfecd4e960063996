"""URLs that name several hosts, which `urlsplit` refuses if one is an IPv6 address."""

import re
from typing import NamedTuple
from urllib.parse import urlsplit

from splitserve.core.errors import StartupError

Address = tuple[str, int]
_FORMS = {
    "sentinel": "redis+sentinel://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...]/SERVICE[/DB]",
    "cluster": "redis+cluster://[[USER]:PASSWORD@]HOST:PORT[,HOST:PORT...]",
}
_PATHS = {"sentinel": r"/([^/@?#]+)(/\d*)?", "cluster": r"()(/0?)?"}
_DEFAULT_PORTS = {"sentinel": 26379, "cluster": 6379}


class Hosts(NamedTuple):
    addresses: list[Address]
    service: str  # as Sentinels name it
    plain_url: str  # of one server, with the same credentials, database and options


def split_hosts(url: str, kind: str) -> Hosts:
    try:
        return _split(url, kind)
    except ValueError:  # its text may quote a part of the password
        advice = "percent-encode any / ? # [ ] in the password"
        raise StartupError(f"redis_url: write {_FORMS[kind]}; {advice}") from None


def _split(url: str, kind: str) -> Hosts:
    credentials, hosts = r"([^/?#\[\]]*@)?", r"([^/?#@]+)"
    match = re.fullmatch(rf"(\w+)\+{kind}://{credentials}{hosts}{_PATHS[kind]}(\?[^#]*)?", url)
    if not match:
        raise ValueError
    scheme, credentials, hosts, service, database, query = match.groups("")
    addresses = []
    for parts in (urlsplit(f"//{host}") for host in hosts.split(",")):
        if not parts.hostname:
            raise ValueError
        addresses.append((parts.hostname, parts.port or _DEFAULT_PORTS[kind]))
    return Hosts(addresses, service, f"{scheme}://{credentials}server{database}{query}")
