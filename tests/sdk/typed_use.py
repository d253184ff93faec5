"""What a type checker must make of the SDK. It is checked, and never run."""

from typing import Any, assert_type

from lowbit_client import AsyncClient, AsyncJob, Client, Job, Tensors


def blocking(client: Client) -> None:
    assert_type(client.ready(), bool)
    assert_type(client.infer("m", {"x": [1.0]}, timeout=1), Tensors)
    assert_type(client.submit("m", {}), Job[Tensors])
    assert_type(client.submit("m", {}).result(timeout=1), Tensors)
    assert_type(client.compile("m", "m.onnx").result()["report"], dict[str, Any])
    client.infer("m", {}, timeout="soon")  # type: ignore[arg-type]


async def awaiting(client: AsyncClient) -> None:
    assert_type(await client.infer("m", {}), Tensors)
    job = await client.submit("m", {})
    assert_type(job, AsyncJob[Tensors])
    assert_type(await job.result(), Tensors)
    assert_type((await client.index())[0]["pinned"], bool)
