import socket
import subprocess
import time

import redis

from splitserve.rpc.network import check_port


class RedisServer:
    def __init__(self, *options, file=None):
        """`url` and `client` are plain, with no password, whatever the options ask for."""
        self.options = [str(option) for option in options]
        self.file = [str(file)] if file else []
        self.port = check_port("127.0.0.1", 0, "")
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        command = ["redis-server", *self.file, "--bind", "127.0.0.1", "--port", str(self.port)]
        command += ["--save", ""]
        self.process = subprocess.Popen([*command, *self.options], stdout=subprocess.DEVNULL)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise RuntimeError("redis-server ended")

    def stop(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()

    __enter__, __exit__ = start, stop
