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
    host: str = _option("127.0.0.1", "Address or name to listen on; :: is every IPv4 and IPv6 address.")
    port: int = _option(8000, "Port to listen on; 0 picks a free one.", 0)
    grpc_port: int | None = _option(None, "Port for gRPC, which is off without it; 0 picks a free one.", 0)
    tls_cert_file: Path | None = _option(None, "A PEM certificate chain. With it, both ports take only TLS.")
    tls_key_file: Path | None = _option(None, "The certificate's PEM private key, without a passphrase.")
    log_format: Literal["auto", "text", "json"] = _option(
        "auto", "auto is text on a terminal and JSON elsewhere."
    )
    access_log: bool = _option(False, "Log every request, not only the server's own failures.")
    shutdown_delay_seconds: int = _option(
        0, "After SIGTERM, go on accepting requests for this long with readiness off.", 0
    )
    drain_seconds: float = _option(25.0, "Time that accepted requests get at shutdown.", 0)


@dataclass(frozen=True)
class RepositorySettings:
    paths: tuple[Path, ...] = ()
    data_dir: Path = _option(Path("lowbit-data"), "Folder for all that the server writes.")
    watch: bool = _option(False, "Follow changes in the served paths and the data folder, as replicas must.")
    watch_seconds: float = _option(1.0, "How often --watch looks.", 0.05)


@dataclass(frozen=True)
class WorkerSettings:
    workers: int | None = _option(
        None, "Workers for each version. Without it, pools grow and shrink in the CPU quota.", 1
    )
    threads: int | None = _option(
        None,
        "Threads in each worker. Without it, one; and without --workers too, a lone request"
        " borrows idle CPUs.",
        1,
    )
    max_batch_size: int = _option(32, "Most rows joined into one run; 1 turns batching off.", 1)
    batches_per_step: int = _option(4, "Most batches handed to a worker in one message.", 1)
    idle_seconds: float = _option(60.0, "Stop a spare worker after this long without work.", 0.1)
    stuck_seconds: float = _option(
        5.0, "Kill a worker that has run only for callers who timed out, this long past a deadline.", 0
    )
    load_timeout_seconds: float = _option(300.0, "Time that a worker gets to load and warm up.", 0)
    max_worker_memory_bytes: Bytes | None = _option(
        None, "Private memory that a worker may allocate. Without it, a share of the machine's.", 1
    )


@dataclass(frozen=True)
class JobSettings:
    jobs_db: str | None = _option(
        None, "A postgresql:// URL. Without it, jobs are in SQLite in the data folder.", shown=False
    )
    job_ttl_seconds: float = _option(86400.0, "Keep a finished job and its result this long.", 0.1)
    job_timeout_seconds: float = _option(600.0, "Deadline for an inference job, once it is running.", 0.001)
    job_lease_seconds: float = _option(
        10.0, "Run a job again when its server has been silent for this long.", 1
    )
    max_jobs: int = _option(10000, "Unfinished jobs for each model; 0 turns jobs off.", 0)
    max_jobs_bytes: Bytes = _option(4096 * _MIB, "Bytes of unfinished jobs for each model.", 1)
    max_results_bytes: Bytes = _option(
        4096 * _MIB, "Bytes of all finished jobs; past it, new jobs are refused.", 1
    )


@dataclass(frozen=True)
class CompileLimits:
    compile_timeout_seconds: float = _option(3600.0, "Deadline for a compile, once it is running.", 0.001)
    max_compile_memory_bytes: Bytes | None = _option(
        None, "Private memory that a compile job may allocate. Without it, half of the machine's.", 1
    )


@dataclass(frozen=True)
class AccessSettings:
    api_key: str | None = _option(None, "Key for calling models.", shown=False)
    admin_key: str | None = _option(None, "Key for calling and changing models.", shown=False)
    trusted_origins: str = _option(
        "", "Comma-separated origins to accept beside the server's own, such as a proxy's."
    )


@dataclass(frozen=True)
class QueueLimits:
    request_timeout_seconds: float = _option(
        60.0, "Deadline for inference; a request may ask for less.", 0.001
    )
    max_queue_requests: int = _option(512, "Requests in progress for each version.", 1)
    max_queue_bytes: Bytes = _option(256 * _MIB, "Bytes of those requests.", 1)


@dataclass(frozen=True)
class ConnectionLimits:
    header_timeout_seconds: float = _option(30.0, "Time that a client gets to send its headers.", 0.1)
    keep_alive_seconds: int = _option(
        75, "Time that a connection may idle between requests; keep it above a load balancer's.", 1
    )
    max_connections: int = _option(10000, "Open connections; further ones get only health and metrics.", 1)
    max_header_bytes: Bytes = _option(64 << 10, "Size of a request's path and headers.", 1024)


@dataclass(frozen=True)
class RequestLimits:
    body_timeout_seconds: float = _option(
        30.0, "Time that a client gets to send each MiB of a body, or to read any of a reply.", 0.001
    )
    max_body_bytes: Bytes = _option(64 * _MIB, "Size of a request body as sent.", 1)
    max_upload_bytes: Bytes = _option(4096 * _MIB, "Size of an uploaded bundle, model or variable.", 1)
    max_decompressed_bytes: Bytes = _option(64 * _MIB, "Size of a body once decompressed.", 1)
    max_tensor_bytes: Bytes = _option(256 * _MIB, "Size of one input or output tensor.", 1)
    max_tensor_rank: int = _option(16, "Dimensions of an input tensor.", 0)
    max_json_depth: int = _option(64, "Nesting of arrays and objects in a body.", 4)
    max_task_bytes: Bytes = _option(32 * _MIB, "Size of a body to embed, rerank or classify.", 1)
    max_inputs: int = _option(2048, "Texts, documents or images in one such request.", 1)
    truncate: bool = _option(False, "Cut a text past the model's limit, unless its request says otherwise.")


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
