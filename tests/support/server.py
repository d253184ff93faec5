"""Starts real servers, and talks to them with nothing of lowbit's own."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype, triton_to_np_dtype

LOWBIT = [sys.executable, "-m", "lowbit"]


def environment(**extra):
    own = {name: value for name, value in os.environ.items() if not name.startswith("LOWBIT_")}
    return own | extra


def wait_for(condition, seconds=30):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.01)
    return value


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def connections_of(process, kind="inet"):
    return (getattr(process, "net_connections", None) or process.connections)(kind)  # renamed in psutil 6


@contextlib.contextmanager
def steady_load(call, clients=4, seconds=170):
    """Calls ``call`` over and over from several threads. Yields the growing list of what it returned."""
    results, stop, give_up = [], threading.Event(), time.monotonic() + seconds

    def loop():
        while not stop.is_set() and time.monotonic() < give_up:
            results.append(call())

    with ThreadPoolExecutor(clients) as threads:
        loops = [threads.submit(loop) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
    for each in loops:
        each.result()


def form(**fields):
    """A multipart body, and its headers."""
    parts = [
        b'--fence\r\nContent-Disposition: form-data; name="%b"; filename="../x"\r\n\r\n%b\r\n'
        % (name.encode(), value if isinstance(value, bytes) else json.dumps(value).encode())
        for name, value in fields.items()
    ]
    return b"".join([*parts, b"--fence--\r\n"]), {"Content-Type": "multipart/form-data; boundary=fence"}


def tensor(name, array):
    array = np.asarray(array)
    datatype = np_to_triton_dtype(array.dtype)
    return {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}


def envelope(feeds, **fields):
    return {"inputs": [tensor(name, value) for name, value in feeds.items()], **fields}


def binary_request(feeds, **fields):
    """A body with raw tensors, and its headers."""
    inputs = [
        {
            "name": name,
            "datatype": np_to_triton_dtype(value.dtype),
            "shape": value.shape,
            "parameters": {"binary_data_size": value.nbytes},
        }
        for name, value in feeds.items()
    ]
    text = json.dumps({"inputs": inputs, **fields}).encode()
    body = b"".join([text, *(value.tobytes() for value in feeds.values())])
    return body, {"Inference-Header-Content-Length": str(len(text))}


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @classmethod
    def read(cls, connection):
        response = connection.getresponse()
        return cls(response.status, response.headers, response.read())

    @property
    def json(self):
        return json.loads(self.body)

    def ok(self, status=200):
        assert self.status == status, self.body
        return self.json

    def __getitem__(self, name):
        assert self.status == 200, self.body
        (found,) = (output for output in self.json["outputs"] if output["name"] == name)
        return np.array(found["data"], triton_to_np_dtype(found["datatype"])).reshape(found["shape"])

    def expect(self, status, code, *phrases):
        assert (self.status, self.json.get("code")) == (status, code), self.body
        assert self.headers["Content-Type"] == "application/json"
        assert set(self.json) == {"error", "code"}
        for phrase in phrases:
            assert phrase in self.json["error"], self.body


class Server:
    def __init__(self, folder, *arguments, env=None, wrapper=(), seconds=120):
        """``wrapper`` is a command that execs the server, and ``seconds`` how long it may take to listen."""
        self._seconds = seconds
        folder.mkdir(parents=True, exist_ok=True)
        self.data_dir = folder / "lowbit-data"
        self.log_path = folder / "server.log"
        with self.log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*wrapper, *LOWBIT, "serve", "--port", "0", *map(str, arguments)],
                cwd=folder,
                env=environment(**env or {}),
                stderr=log,
            )

    def __enter__(self):
        try:
            self.url = wait_for(lambda: self._announced("Listening"), self._seconds)["url"]
            self.address = self.url.partition("://")[2]
            wait_for(lambda: self._announced("Ready"), seconds=120)
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGTERM)
        try:
            self.process.wait(30)
        finally:
            self.process.kill()
        assert "Traceback" not in self.log_path.read_text(), self.log_path.read_text()

    @property
    def grpc_address(self):
        return self._announced("gRPC")["address"]

    def kill(self):
        """kill -9, and the wait for its children to notice."""
        children = self.workers()
        self.process.kill()
        self.process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.resume()
        wait_for(lambda: all(map(is_gone, children)))

    def _announced(self, word):
        assert self.process.poll() is None, self.log_path.read_text()
        return next((entry for entry in self.log() if entry["message"].startswith(word)), None)

    def log(self):
        lines = self.log_path.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]

    def connect(self):
        return http.client.HTTPConnection(self.address, timeout=60)

    def begin(self, method, path, body=None, headers=None):
        """Sends a request and returns its connection, with the reply unread."""
        connection = self.connect()
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def finish(self, connection):
        with contextlib.closing(connection):
            return Answer.read(connection)

    def call(self, method, path, body=None, headers=None):
        return self.finish(self.begin(method, path, body, headers))

    def get(self, path, headers=None):
        return self.finish(self.begin("GET", path, None, headers))

    def post(self, model, body, headers=None):
        return self.finish(self.begin("POST", f"/v2/models/{model}/infer", body, headers))

    def begin_infer(self, model, feeds, **fields):
        return self.begin("POST", f"/v2/models/{model}/infer", envelope(feeds, **fields))

    def infer(self, model, feeds, **fields):
        return self.finish(self.begin_infer(model, feeds, **fields))

    def upload(self, model, bundle):
        return self.call("PUT", f"/v2/repository/models/{model}", bundle.read_bytes())

    def change(self, model, action, **parameters):
        return self.call("POST", f"/v2/repository/models/{model}/{action}", {"parameters": parameters})

    def index(self, model):
        entries = self.call("POST", "/v2/repository/index").ok()
        return {int(entry["version"]): entry for entry in entries if entry["name"] == model}

    def write(self, model, variable, tensors, **parameters):
        body, headers = binary_request(tensors, parameters=parameters)
        return self.call("PUT", f"/v2/models/{model}/variables/{variable}", body, headers)

    def submit(self, model, feeds, headers=None, **fields):
        return self.call("POST", f"/v2/models/{model}/jobs", envelope(feeds, **fields), headers)

    def compile(self, name, headers=None, **fields):
        body, own = form(**fields)
        return self.call("POST", f"/v2/repository/models/{name}/compile", body, own | (headers or {}))

    def job(self, job, wait=0):
        """``job`` is any reply that described it."""
        return self.get(f"/v2/jobs/{job['id']}?wait={wait}").ok()

    def result(self, job, query=""):
        self.job(job, wait=55)
        return self.get(f"/v2/jobs/{job['id']}/result{query}")

    def stats(self, model):
        return self.get(f"/v2/models/{model}/stats").json["model_stats"][-1]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def workers(self):
        """The workers and any compiler, without the fork server."""
        found = []
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += child.children() if "lowbit.workers.fork_server" in child.cmdline() else [child]
        return [process for process in found if not is_gone(process)]
