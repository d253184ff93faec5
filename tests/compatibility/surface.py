"""Observes lowbit's public surface from outside, in the same way for a release and for today's code."""

import asyncio
import contextlib
import inspect
import io
import re
import runpy
import sys
from unittest import mock

import psutil
from prometheus_client.parser import text_string_to_metric_families

import lowbit
import lowbit_client
from support.server import envelope, environment, wait_for

API_KEY, ADMIN_KEY = "caller", "keeper"
CALLER, ADMIN = ({"Authorization": f"Bearer {key}"} for key in (API_KEY, ADMIN_KEY))


def run_command(*arguments, **variables):
    """Runs ``lowbit`` in this process, which saves its start-up time. Returns success and the output."""
    output, status = io.StringIO(), None
    with (
        mock.patch.object(sys, "argv", ["lowbit", *map(str, arguments)]),
        mock.patch.dict("os.environ", environment(**variables), clear=True),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            runpy.run_module("lowbit", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    return not status, output.getvalue() + (status if isinstance(status, str) else "")


def output_of(*arguments):
    succeeded, output = run_command(*arguments)
    assert succeeded, output
    return output


def flags_of(command):
    flag = r"(?<![\w-])(?:--\w+(?:-\w+)*|-[a-z])(?![\w-])"
    return sorted(set(re.findall(flag, output_of(*command, "--help"))))


def refuses_variable(name):
    """Whether ``lowbit serve`` names the option when its variable has a bad value, and so reads it."""
    succeeded, output = run_command("serve", "missing.lowbit", **{name: "not valid"})
    return not succeeded and name.removeprefix("LOWBIT_") in output.upper().replace("-", "_")


def stock_answers(path, feeds):
    import onnxruntime  # after lowbit, which turns its telemetry off

    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))


def task_inputs(call):
    """A record holds an image's file as an array of bytes."""
    return [each if isinstance(each, str) else each.tobytes() for each in call["inputs"]]


def task_answers(caller, call, **more):
    """Makes a recorded call on a Runner or a Client."""
    keywords = call["keywords"] | more
    query = [keywords.pop("query")] if "query" in keywords else []
    return as_answers(getattr(caller, call["task"])(*query, task_inputs(call), **keywords))


def as_answers(result):
    return result._asdict() if isinstance(result, tuple) else {"values": result}


def python_names(server, bundle, feeds):
    """Each public name and member: its parameters, an error's base classes, or None for plain data."""
    exported = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (lowbit, lowbit_client)
        for name in module.__all__
    }
    with lowbit_client.Client(server.url, ADMIN_KEY) as client:
        job = client.submit("m", feeds)
        runner = lowbit.Runner(bundle, threads=1)
        instances = [runner, client, job, job.result(timeout=60), *asyncio.run(_async_handles(server, job))]
    names = {}
    for name, value in exported.items():
        if isinstance(value, type) and issubclass(value, Exception):
            bases = [
                base for base in value.__mro__ if base.__module__ == "builtins" or base in exported.values()
            ]
            names[name] = {"bases": [base.__name__ for base in bases]}
        elif name.endswith(("Job", "Tensors")):  # programs receive these, and never construct them
            names[name] = None
        else:
            names[name] = _parameters(value)
        for instance in (each for each in instances if type(each) is value):
            for member in set(dir(instance)) - set(dir(dict)):
                if not member.startswith("_") or member in ("__enter__", "__aenter__"):
                    names[f"{name}.{member}"] = _parameters(getattr(instance, member))
    return dict(sorted(names.items()))


async def _async_handles(server, job):
    async with lowbit_client.AsyncClient(server.url, ADMIN_KEY) as client:
        return client, await client.job(job.id)


def _parameters(function):
    if not callable(function):
        return None
    return {
        "parameters": [
            {"name": each.name, "kind": each.kind.name}
            | ({} if each.default is each.empty else {"default": repr(each.default)})
            for each in inspect.signature(function).parameters.values()
        ]
    }


def routes(server):
    """Each method and path, alone and with each of its query parameters."""
    found = {f"GET {path}" for path in ("/", "/docs", "/metrics") if server.get(path).status == 200}
    for path, operations in server.get("/openapi.json").ok()["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {re.sub(r'{[^}]*}', '*', path)}"
            queries = [each["name"] for each in operation.get("parameters", ()) if each.get("in") == "query"]
            found |= {route, *(f"{route}?{name}" for name in queries)}
    return sorted(found)


def errors_and_metrics(server, feeds):
    """Provokes errors on the model ``m`` of a server with both keys and ``--max-jobs 1``.

    Returns each error's status and code, and each metric's kind and labels while a job is unfinished.
    """
    server.post("m", envelope(feeds), CALLER).ok()
    server.get(f"/v2/jobs/{server.submit('m', feeds, CALLER).ok(202)['id']}?wait=55", CALLER).ok()
    answers = {
        "no tensors": server.post("m", {"inputs": []}, CALLER),
        "an index out of range": server.post("m", envelope(feeds | {"ids": feeds["ids"] + 99}), CALLER),
        "a damaged bundle": server.call("PUT", "/v2/repository/models/m", b"no zip", ADMIN),
        "no key": server.infer("m", feeds),
        "the wrong role": server.get("/v2/jobs", CALLER),
        "no such model": server.get("/v2/models/absent", CALLER),
        "the wrong method": server.get("/v2/models/m/infer", CALLER),
        "deleting a served file": server.call("DELETE", "/v2/repository/models/m/versions/1", None, ADMIN),
        "a huge body": server.post("m", None, CALLER | {"Content-Length": str(1 << 40)}),
        "a huge header": server.get("/v2", CALLER | {"X-Padding": "x" * 70_000}),
    }
    with paused_workers(server):
        job = f"/v2/jobs/{server.submit('m', feeds, CALLER).ok(202)['id']}"
        wait_for(lambda: server.metric("lowbit_jobs_unfinished"))
        metrics = _metrics(server)
        answers["a full backlog"] = server.submit("m", feeds, CALLER)
        answers["a deadline"] = server.post("m", envelope(feeds, parameters={"timeout": 1000}), CALLER)
        answers["an unfinished job"] = server.get(f"{job}/result", CALLER)
        server.call("DELETE", job, None, CALLER).ok()
        answers["a cancelled job"] = server.get(f"{job}/result", CALLER)
    return {case: [answer.status, answer.json["code"]] for case, answer in answers.items()}, metrics


@contextlib.contextmanager
def paused_workers(server):
    def signal_all(action):
        for worker in server.workers():
            with contextlib.suppress(psutil.NoSuchProcess):  # a cancelled compile may just have ended
                action(worker)

    signal_all(psutil.Process.suspend)
    try:
        yield
    finally:
        signal_all(psutil.Process.resume)


def _metrics(server):
    """A sample's name, with its kind and each of its labels."""
    families = text_string_to_metric_families(server.get("/metrics").body.decode())
    return sorted(
        {
            f"{sample.name} {family.type} {label}"
            for family in families
            for sample in family.samples
            for label in sample.labels
            if sample.name.startswith("lowbit_")
        }
    )


def as_arguments(options):
    """Flags and their values as a command line. True marks a switch."""
    return [word for flag, value in options.items() for word in ([flag] if value is True else [flag, value])]
