"""Starts the control plane and the node. Only process 1 of a sandbox may: nothing stops them."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from support.cluster.images import PAUSE
from support.cluster.sandbox import shell
from support.kube_server import KubeServer, wait

NAME = "node"
# What the node advertises, so that pods with real requests fit on a small machine.
CPUS, MEMORY_GIB = 32, 96
_VOLUMES = 100
_OWN_MOUNTS = ("unshare", "--mount", "--propagation=unchanged")
_CNI_FOLDERS = ("/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin")
# The kubelet would set these, which no namespace has a copy of.
_SYSCTLS = {
    "vm/overcommit_memory": 1,
    "vm/panic_on_oom": 0,
    "kernel/panic": 10,
    "kernel/panic_on_oops": 1,
    "kernel/keys/root_maxkeys": 1_000_000,
    "kernel/keys/root_maxbytes": 25_000_000,
}


class Network(NamedTuple):
    address: str  # of the node, which is the pods' gateway too
    pods: str
    services: str
    anywhere: str


IPV4 = Network("10.244.0.1", "10.244.0.0/16", "10.96.0.0/16", "0.0.0.0/0")
IPV6 = Network("fd00:244::1", "fd00:244::/64", "fd00:96::/112", "::/0")


def cni_folder():
    return next((folder for folder in _CNI_FOLDERS if Path(folder, "bridge").exists()), None)


class Node(KubeServer):
    def __init__(self, folder, network):
        super().__init__(folder)
        self._network = network
        host = f"[{network.address}]" if network is IPV6 else network.address
        self.http.base_url = self.url = self.url.replace("127.0.0.1", host)

    def start_runtime(self):
        """Images can be loaded once this returns."""
        self._make_bridge()
        self._start_containerd()
        wait(lambda: not subprocess.run(["ctr", "version"], capture_output=True).returncode)

    def start_kubernetes(self):
        self.__enter__()
        shutil.copy(self.admin, self.folder / "kubeconfig")
        client = (f"--kubeconfig={self.admin}", "--secure-port=0", "--leader-elect=false")
        self._start(
            *("kube-controller-manager", *client, f"--root-ca-file={self.folder}/apiserver.crt"),
            f"--flex-volume-plugin-dir={self.folder}/volume-plugins",
            "--node-monitor-grace-period=1h",  # a busy machine is not a lost node
        )
        self._start("kube-scheduler", *client)
        self._start_kubelet()
        self._start_services()
        self._make_volumes()
        wait(self._is_ready)

    def _start(self, program, *arguments, wrapper=()):
        if program == "kube-apiserver":  # the last of two flags counts
            arguments += (
                f"--bind-address={self._network.address}",
                f"--advertise-address={self._network.address}",
                f"--service-cluster-ip-range={self._network.services}",
                "--endpoint-reconciler-type=lease",
                "--kubelet-preferred-address-types=InternalIP",
            )
        with (self.folder / f"{program}.log").open("w") as log:
            subprocess.Popen(
                [*wrapper, program, *arguments],
                env={name: os.environ[name] for name in ("PATH", "TMPDIR")},  # no proxy
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def _write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return file

    def _make_bridge(self):
        network = self._network
        for name, value in {
            "ipv4/ip_forward": 1,
            "bridge/bridge-nf-call-iptables": 1,
            "bridge/bridge-nf-call-ip6tables": 1,
            **({"ipv6/conf/all/forwarding": 1} if network is IPV6 else {}),
            **({"ipv6/conf/default/accept_dad": 0} if network is IPV6 else {}),
        }.items():
            Path("/proc/sys/net", name).write_text(str(value))
        # Left to itself, a bridge changes its hardware address as pods come and go.
        shell(
            """
            hostname "$1"
            ip link add cni0 address 02:00:00:00:00:01 type bridge
            ip address add "$2" dev cni0 $4
            ip link set cni0 up
            ip route add "$3" dev cni0
            """,
            *(NAME, f"{network.address}/{network.pods.partition('/')[2]}", network.services),
            "nodad" * (network is IPV6),
        )
        addresses = {"type": "host-local", "ranges": [[{"subnet": network.pods}]]}
        addresses["routes"] = [{"dst": network.anywhere}]
        bridge = {"type": "bridge", "bridge": "cni0", "isGateway": True, "hairpinMode": True}
        config = {"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge | {"ipam": addresses}]}
        self._write("cni/pods.conflist", config)

    def _start_containerd(self):
        # About 2.5 GiB. On disk, each container's end would flush the whole file system.
        snapshots = self.folder / "containerd/io.containerd.snapshotter.v1.overlayfs"
        shell('mkdir -p "$1"; mount -t tmpfs tmpfs "$1"', snapshots)
        config = f"""
            version = 2
            root = "{self.folder}/containerd"
            [plugins."io.containerd.internal.v1.opt"]
            path = "{self.folder}/opt"
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{PAUSE}"
            restrict_oom_score_adj = true
            disable_apparmor = true
            cni = {{bin_dir = "{cni_folder()}", conf_dir = "{self.folder}/cni"}}
        """
        self._start("containerd", f"--config={self._write('containerd.toml', config)}")

    def _start_kubelet(self):
        config = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
            "authorization": {"mode": "AlwaysAllow"},
            "address": self._network.address,
            "clusterDNS": [self._network.address],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "cgroupsPerQOS": False,
            "enforceNodeAllocatable": [],
            "failCgroupV1": False,
            "failSwapOn": False,
            "featureGates": {"KubeletInUserNamespace": True},
            "oomScoreAdj": 0,
            "makeIPTablesUtilChains": False,
            # The disk is the machine's, and no image could be pulled again.
            "evictionHard": {"memory.available": "1Mi"},
            "imageGCHighThresholdPercent": 100,
            "podLogsDir": f"{self.folder}/pod-logs",
            "volumePluginDir": f"{self.folder}/volume-plugins",
        }
        for name, value in _SYSCTLS.items():
            self._write(f"proc/sys/{name}", f"{value}\n")
        self._write("proc/meminfo", f"MemTotal: {MEMORY_GIB << 20} kB\nSwapTotal: 0 kB\n")
        self._write("system/cpu/online", f"0-{CPUS - 1}\n")
        for cpu in range(CPUS):
            self._write(f"system/cpu/cpu{cpu}/topology/core_id", f"{cpu}\n")
            self._write(f"system/cpu/cpu{cpu}/topology/physical_package_id", "0\n")
        # Only the kubelet sees these files. Its mounts of volumes still reach containerd.
        disguise = f"""
            mount --make-rslave /proc; mount --make-rslave /sys
            mount --bind -o ro /proc/sys /proc/sys
            for name in meminfo {" ".join(f"sys/{name}" for name in _SYSCTLS)}; do
                mount --bind "$0/proc/$name" /proc/$name
            done
            mount --bind "$0/system" /sys/devices/system
            exec "$@"
        """
        self._start(
            *("kubelet", f"--config={self._write('kubelet.json', config)}"),
            *(f"--kubeconfig={self.admin}", f"--root-dir={self.folder}/kubelet"),
            *(f"--node-ip={self._network.address}", "--housekeeping-interval=60s"),
            wrapper=(*_OWN_MOUNTS, "sh", "-ec", disguise, self.folder),
        )

    def _start_services(self):
        self._start(
            *("kube-proxy", f"--kubeconfig={self.admin}", "--proxy-mode=nftables"),
            *(f"--cluster-cidr={self._network.pods}", "--oom-score-adj=0"),
            "--conntrack-max-per-core=0",  # that limit is the whole machine's
        )
        config = f"""
            cluster.local in-addr.arpa ip6.arpa {{
                bind {self._network.address}
                kubernetes {{
                    kubeconfig {self.admin} it
                }}
            }}
        """
        self._start("coredns", "-conf", self._write("Corefile", config))

    def _make_volumes(self):
        """A stock of local volumes stands in for a provisioner. Each is used once."""
        default = {"storageclass.kubernetes.io/is-default-class": "true"}
        storage_class = {"metadata": {"name": "standard", "annotations": default}}
        storage_class["provisioner"] = "kubernetes.io/no-provisioner"
        path = "/apis/storage.k8s.io/v1/storageclasses"
        self.http.post(path, json=storage_class).raise_for_status()
        for number in range(_VOLUMES):
            folder = self.folder / "volumes" / str(number)
            folder.mkdir(parents=True)
            volume = local_volume(f"stock-{number}", folder, "standard")
            self.http.post("/api/v1/persistentvolumes", json=volume).raise_for_status()

    def _is_ready(self):
        node = self.http.get(f"/api/v1/nodes/{NAME}").json()
        return "spec" in node and not node["spec"].get("taints")


def local_volume(name, folder, storage_class):
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NAME]}
    spec = {
        "local": {"path": str(folder)},
        "storageClassName": storage_class,
        "capacity": {"storage": "1Ti"},
        "accessModes": ["ReadWriteOnce", "ReadWriteMany", "ReadOnlyMany"],
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
    }
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": spec,
    }
