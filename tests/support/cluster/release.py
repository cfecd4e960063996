"""An installed chart, as its users and its operator reach it: through its Service."""

import base64
import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from scripts.images import CHART, ROOT
from splitserve.client import Client
from support import processes
from support.checkpoints import assert_greedy
from support.clusters import GREEDY, random_prompt
from support.processes import HTTP

PARTS = ("prefill", "decode", "router", "controller", "head", "redis", "ray-store")
WAIT = ("--wait", "--timeout=6m")


class Release:
    def __init__(self, namespace, model):
        self.namespace, self._model, self._seeds = namespace, model, itertools.count()

    def install(self, values):
        self.namespace.install(values, *WAIT)
        address = self.namespace.get("service", "splitserve")["spec"]["clusterIP"]
        self._host = f"[{address}]" if ":" in address else address
        self._url = f"http://{self._host}:8000"
        keys = self.namespace.get("secret", "splitserve")["data"]
        self._keys = {name: base64.b64decode(key).decode() for name, key in keys.items()}

    def upgrade(self, values, *flags):
        command = "upgrade", "splitserve", ROOT / CHART, "--reuse-values"
        self.namespace.helm(*command, *flags, values=values)

    def pods(self, part=None):
        """Those that are not ending. Of workers, `part` is the job."""
        pods = self.namespace.list("pods", "app.kubernetes.io/instance=splitserve")
        return [
            pod
            for pod in pods
            if part in (None, part_of(pod))
            and "deletionTimestamp" not in pod["metadata"]
            and pod["status"]["phase"] != "Succeeded"
        ]

    def status(self):
        headers = {"Authorization": f"Bearer {self._keys['admin-token']}"}
        return HTTP.get(f"{self._url}/admin/status", headers=headers).json()

    def workers(self):
        return {worker["id"]: worker for worker in self.status()["workers"]}

    def lives(self):
        """Changes if any worker is restarted."""
        restarts = {name_of(pod): restarts_of(pod) for pod in self.pods()}
        return {id: (worker["pid"], restarts.get(id)) for id, worker in self.workers().items()}

    def process(self, pod, pid):
        """The process that has this id inside that pod."""
        for process in psutil.process_iter():
            with (
                contextlib.suppress(psutil.Error, OSError),
                open(f"/proc/{process.pid}/status") as f,
            ):
                ids = next(line for line in f if line.startswith("NSpid")).split()
                if ids[-1] == str(pid) and process.environ().get("POD_NAME") == pod:
                    return process
        raise LookupError(f"{pod} has no process {pid}")

    def scale(self, *flags):
        done = processes.run_here(
            "scale", *flags, "--url", self._url, "--admin-token", self._keys["admin-token"]
        )
        assert "reached in" in done.stdout, done.stderr
        return done.stdout

    def until(self, condition, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, f"never true: {condition.__code__}\n{self.status()}"
            time.sleep(1)
        return result

    def settle(self):
        """Until every pod is ready, none is ending, and the controller has nothing left to do."""

        def is_settled():
            pods = self.namespace.list("pods", "pod-template-hash")
            pods += self.namespace.list("pods", "splitserve/part=ray-store")
            workloads = self.namespace.list("deployments,statefulsets")
            is_whole = len(pods) == sum(each["spec"]["replicas"] for each in workloads)
            return is_whole and all(map(is_ready, pods)) and self.status()["scaling"]["settled"]

        self.until(is_settled)

    def client(self):
        return Client(f"{self._host}:50051", api_key=self._keys["api-key"], resume_timeout_s=0)

    def same(self, client, prompt_tokens=100, tokens=4):
        """Gives the route of a new prompt, whose answer is that of transformers."""
        prompt = random_prompt(prompt_tokens, next(self._seeds))
        reply = client.generate(prompt, max_tokens=tokens, timeout_s=240, **GREEDY)
        assert len(reply.token_ids) == tokens
        assert_greedy(self._model, prompt, reply.token_ids)
        return reply.route

    def hands_off(self):
        with self.client() as client:
            route = self.same(client, 300)
        return route if route.transferred_tokens == 288 else None

    @contextlib.contextmanager
    def load(self):
        """Short requests over HTTP and long answers over gRPC, of which none may fail."""

        def over_http():
            body = {"prompt": random_prompt(100, next(self._seeds)), "max_tokens": 4}
            headers = {"Authorization": f"Bearer {self._keys['api-key']}"}
            reply = HTTP.post(
                f"{self._url}/v1/completions", json=body | {"ignore_eos": True}, headers=headers
            )
            assert reply.is_success, reply.text
            assert reply.json()["usage"]["completion_tokens"] == 4

        def repeat(ask):
            count = 0
            while not ended.wait(0.3) or not count:
                ask()
                count += 1
            return count

        ended = threading.Event()
        with self.client() as client, ThreadPoolExecutor() as threads:
            asks = over_http, lambda: self.same(client, tokens=400)
            jobs = [threads.submit(repeat, ask) for ask in asks]
            try:
                yield
            finally:
                ended.set()
        print("requests answered, over HTTP and gRPC:", *(job.result() for job in jobs))


def name_of(pod):
    return pod["metadata"]["name"]


def part_of(pod):
    labels = pod["metadata"]["labels"]
    return labels.get("splitserve/job", labels["splitserve/part"])


def restarts_of(pod):
    return sum(each["restartCount"] for each in pod["status"].get("containerStatuses", []))


def is_ready(pod):
    conditions = {each["type"]: each["status"] for each in pod["status"].get("conditions", [])}
    return conditions.get("Ready") == "True" and "deletionTimestamp" not in pod["metadata"]
