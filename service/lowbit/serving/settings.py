"""The server's settings, in groups. Each field is a flag of ``lowbit serve`` and a LOWBIT_* variable."""
# ruff: noqa: RUF009  (_option returns a dataclass field)

import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NewType, get_type_hints

from lowbit.errors import InvalidInputError

Bytes = NewType("Bytes", int)

_MIB = 1 << 20
_UNIT_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i)?)?b?", re.IGNORECASE)


def parse_bytes(text: str) -> Bytes:
    """Reads sizes such as 1000, 64MB, 64MiB and 2Gi."""
    match = _SIZE.fullmatch(text.strip())
    if match is None:
        raise InvalidInputError(f"{text!r} is not a size; write it as 1000000, 64MB or 2GiB.")
    number, unit, binary = match.groups("")
    return Bytes(int(float(number) * (1024 if binary else 1000) ** _UNIT_POWERS[unit.lower()]))


def split_paths(text: str) -> list[str]:
    """Splits a list of paths at its colons, other than those of hf:// names."""
    return re.findall(r"(?:hf://)?[^:]+", text)


def _option(default: Any, meaning: str, least: float | None = None, shown: bool = True) -> Any:
    return field(default=default, repr=shown, metadata={"help": meaning, "least": least})


@dataclass(frozen=True)
class ServerSettings:
    host: str = _option(
        "127.0.0.1", "The address or name to listen on. Use :: for every IPv4 and IPv6 address."
    )
    port: int = _option(8000, "The port for HTTP. 0 picks a free one.", 0)
    grpc_port: int | None = _option(None, "Also serve gRPC, on this port. 0 picks a free one.", 0)
    tls_cert_file: Path | None = _option(None, "Accept only TLS, with this PEM certificate chain.")
    tls_key_file: Path | None = _option(None, "The certificate's PEM private key, without a passphrase.")
    log_format: Literal["auto", "text", "json"] = _option(
        "auto", "The log's format. auto means text on a terminal, and JSON elsewhere."
    )
    access_log: bool = _option(
        False, "Log every request. By default, only the server's own failures are logged."
    )
    shutdown_delay_seconds: int = _option(
        0, "After SIGTERM, report not ready but keep accepting requests for this long.", 0
    )
    drain_seconds: float = _option(25.0, "How long accepted requests get to finish when the server stops.", 0)


@dataclass(frozen=True)
class RepositorySettings:
    paths: tuple[Path, ...] = ()
    data_dir: Path = _option(
        Path("lowbit-data"), "The folder for uploads, jobs and all else that the server writes."
    )
    watch: bool = _option(
        False, "Pick up changes to the served paths and the data folder. Replicas need this."
    )
    watch_seconds: float = _option(1.0, "How often --watch checks for changes.", 0.05)


@dataclass(frozen=True)
class WorkerSettings:
    workers: int | None = _option(
        None,
        "How many worker processes run each model version. By default, the number follows the load, up to"
        " the number of CPUs.",
        1,
    )
    threads: int | None = _option(
        None,
        "How many threads each worker has. By default it has one, and unless --workers is set, borrows"
        " more while the server is otherwise idle.",
        1,
    )
    max_batch_size: int = _option(
        32, "The most rows to join into one batch. A larger request runs by itself. 1 turns batching off.", 1
    )
    batches_per_step: int = _option(4, "The most batches to hand to a worker at a time.", 1)
    idle_seconds: float = _option(60.0, "Stop a spare worker after this long without work.", 0.1)
    stuck_seconds: float = _option(
        5.0, "Replace a worker that is still busy this long after a deadline, if no caller waits for it.", 0
    )
    load_timeout_seconds: float = _option(300.0, "How long a worker may take to load its model.", 0)
    max_worker_memory_bytes: Bytes | None = _option(
        None,
        "The most memory that a worker may use beside the shared weights. By default, the server divides"
        " the available memory among its workers.",
        1,
    )


@dataclass(frozen=True)
class JobSettings:
    jobs_db: str | None = _option(
        None,
        "Store jobs in the database at this postgresql:// URL. By default, they are stored in the data"
        " folder.",
        shown=False,
    )
    job_ttl_seconds: float = _option(86400.0, "Keep a finished job and its result this long.", 0.1)
    job_timeout_seconds: float = _option(600.0, "How long an inference job may run.", 0.001)
    job_lease_seconds: float = _option(
        10.0, "Run a job again if the server that took it has been silent for this long.", 1
    )
    max_jobs: int = _option(10000, "The most unfinished jobs for each model. 0 turns jobs off.", 0)
    max_jobs_bytes: Bytes = _option(
        4096 * _MIB, "The most space that each model's unfinished jobs may take.", 1
    )
    max_results_bytes: Bytes = _option(
        4096 * _MIB, "Refuse new jobs while the results of finished ones take this much space.", 1
    )


@dataclass(frozen=True)
class CompileLimits:
    compile_timeout_seconds: float = _option(3600.0, "How long a compile job may run.", 0.001)
    max_compile_memory_bytes: Bytes | None = _option(
        None, "The most memory that a compile may use. By default, it is half of the available memory.", 1
    )


@dataclass(frozen=True)
class AccessSettings:
    api_key: str | None = _option(
        None,
        "Require a key for calling models. Prefer the environment variable, which other users cannot see.",
        shown=False,
    )
    admin_key: str | None = _option(
        None,
        "A key that can both call and change models. Without one, models can be changed only from this"
        " machine, and only if there is no API key.",
        shown=False,
    )
    trusted_origins: str = _option(
        "", "Web origins to accept besides the server's own, such as a proxy's. Separate them with commas."
    )


@dataclass(frozen=True)
class QueueLimits:
    request_timeout_seconds: float = _option(
        60.0, "How long a request may wait and run. A request may ask for less.", 0.001
    )
    max_queue_requests: int = _option(512, "The most requests in progress for each model version.", 1)
    max_queue_bytes: Bytes = _option(
        256 * _MIB, "The most memory that each model version's requests in progress may hold.", 1
    )


@dataclass(frozen=True)
class ConnectionLimits:
    header_timeout_seconds: float = _option(30.0, "How long a client may take to send its headers.", 0.1)
    keep_alive_seconds: int = _option(
        75, "How long a connection may be idle. Keep this above your load balancer's idle timeout.", 1
    )
    max_connections: int = _option(
        10000, "The most open connections. Further ones can reach only health checks and metrics.", 1
    )
    max_header_bytes: Bytes = _option(64 << 10, "The largest size of a request's path and headers.", 1024)


@dataclass(frozen=True)
class RequestLimits:
    body_timeout_seconds: float = _option(
        30.0, "How long a client may take to send each MiB of a body, or pause while reading a reply.", 0.001
    )
    max_body_bytes: Bytes = _option(64 * _MIB, "The largest request body, as it is sent.", 1)
    max_upload_bytes: Bytes = _option(4096 * _MIB, "The largest uploaded bundle, model or variable.", 1)
    max_decompressed_bytes: Bytes = _option(
        64 * _MIB, "The largest request body, once it is decompressed.", 1
    )
    max_tensor_bytes: Bytes = _option(256 * _MIB, "The largest input or output tensor.", 1)
    max_tensor_rank: int = _option(16, "The most dimensions that an input tensor may have.", 0)
    max_json_depth: int = _option(64, "How deeply arrays and objects may be nested in a request.", 4)
    max_task_bytes: Bytes = _option(
        32 * _MIB, "The largest body of a request to embed, rerank or classify.", 1
    )
    max_inputs: int = _option(2048, "The most texts or images in a request to embed, rerank or classify.", 1)
    truncate: bool = _option(
        False,
        "Shorten a text that is too long for its model instead of refusing it. A request can override this.",
    )


@dataclass(frozen=True)
class Settings:
    """All the groups. Only the code that assembles the server takes it whole."""

    server: ServerSettings
    repository: RepositorySettings
    workers: WorkerSettings
    jobs: JobSettings
    compiles: CompileLimits
    access: AccessSettings
    queue: QueueLimits
    connections: ConnectionLimits
    requests: RequestLimits


_GROUPS = get_type_hints(Settings)
OPTIONS = {option.name: option for group in _GROUPS.values() for option in fields(group)}


def make_settings(**options: Any) -> Settings:
    """Checks options, which are named as in ``OPTIONS``, and sorts them into their groups."""
    for name, value in options.items():
        least = OPTIONS[name].metadata.get("least")
        if value is not None and least is not None and not value >= least:
            raise InvalidInputError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")
    for flag, port in (("--port", options.get("port")), ("--grpc-port", options.get("grpc_port"))):
        if (port or 0) > 65535:
            raise InvalidInputError(f"{flag} must be at most 65535, not {port}.")
    if (options.get("tls_cert_file") is None) != (options.get("tls_key_file") is None):
        raise InvalidInputError("TLS needs both --tls-cert-file and --tls-key-file; they may name one file.")
    if "host" in options:  # an IPv6 address may be written as in a URL
        options["host"] = options["host"].removeprefix("[").removesuffix("]")
    api_key, admin_key = options.get("api_key"), options.get("admin_key")
    for flag, key in (("--api-key", api_key), ("--admin-key", admin_key)):
        if key is not None and not re.fullmatch(r"[!-~]+", key.strip()):
            raise InvalidInputError(f"{flag} must be printable ASCII without spaces, and not empty.")
    if api_key is not None and api_key.strip() == (admin_key or "").strip():
        raise InvalidInputError("--api-key and --admin-key are the same; give each role its own key.")
    groups = {
        name: group(**{each.name: options[each.name] for each in fields(group) if each.name in options})
        for name, group in _GROUPS.items()
    }
    return Settings(**groups)
