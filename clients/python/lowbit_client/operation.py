"""Lets one implementation serve both clients.

A call is written once, as a generator that does no network I/O: it yields a ``Send`` or a ``Sleep``, and is
resumed with the response. ``@Operation`` makes that a plain method on ``Blocking`` classes and a coroutine
method on ``Awaiting`` ones, and type checkers see each as such.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass
from types import MethodType
from typing import Any, BinaryIO, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import httpx2

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Send:
    """Resumes with the response, read to its end, or raises the transport's error."""

    build: Callable[[httpx2.Client | httpx2.AsyncClient], httpx2.Request]
    sink: BinaryIO | None
    """Takes the body of a successful response, which then is not kept in memory."""


@dataclass(frozen=True)
class Sleep:
    seconds: float


Steps = Generator[Send | Sleep, Any, T]


def _resume(steps: Steps[T], outcome: object) -> Send | Sleep | StopIteration:
    try:
        return steps.throw(outcome) if isinstance(outcome, Exception) else steps.send(outcome)
    except StopIteration as end:
        return end


class Blocking:
    _http: httpx2.Client

    def _perform(self, step: Send | Sleep) -> httpx2.Response | httpx2.RequestError | None:
        if isinstance(step, Sleep):
            time.sleep(step.seconds)
            return None
        try:
            with contextlib.closing(self._http.send(step.build(self._http), stream=True)) as response:
                if step.sink and response.is_success:
                    step.sink.writelines(response.iter_bytes())
                else:
                    response.read()
                return response
        except httpx2.RequestError as error:
            return error


class Awaiting:
    _http: httpx2.AsyncClient

    async def _perform(self, step: Send | Sleep) -> httpx2.Response | httpx2.RequestError | None:
        if isinstance(step, Sleep):
            await asyncio.sleep(step.seconds)
            return None
        try:
            response = await self._http.send(step.build(self._http), stream=True)
            async with contextlib.aclosing(response):
                if step.sink and response.is_success:
                    async for piece in response.aiter_bytes():
                        step.sink.write(piece)
                else:
                    await response.aread()
                return response
        except httpx2.RequestError as error:
            return error


class Twins(Generic[P, T]):
    """The two methods that one generator makes. Subclasses say what type each has."""

    def __init__(self, steps_of: Callable[Concatenate[Any, P], Steps[T]]) -> None:
        @functools.wraps(steps_of)
        def blocking(owner: Blocking, /, *arguments: P.args, **keywords: P.kwargs) -> Any:
            with contextlib.closing(steps_of(owner, *arguments, **keywords)) as steps:
                outcome = None
                while not isinstance(step := _resume(steps, outcome), StopIteration):
                    outcome = owner._perform(step)
                return step.value

        @functools.wraps(steps_of)
        async def awaiting(owner: Awaiting, /, *arguments: P.args, **keywords: P.kwargs) -> Any:
            with contextlib.closing(steps_of(owner, *arguments, **keywords)) as steps:
                outcome = None
                while not isinstance(step := _resume(steps, outcome), StopIteration):
                    outcome = await owner._perform(step)
                return step.value

        self._blocking, self._awaiting = blocking, awaiting

    def _bind(self, owner: object, kind: type) -> object:
        function = self._awaiting if issubclass(kind, Awaiting) else self._blocking
        return function if owner is None else MethodType(function, owner)


class Operation(Twins[P, T]):
    @overload
    def __get__(self, owner: None, kind: type) -> Self: ...
    @overload
    def __get__(self, owner: Blocking, kind: type) -> Callable[P, T]: ...
    @overload
    def __get__(self, owner: Awaiting, kind: type) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, owner: object, kind: type) -> object:
        return self._bind(owner, kind)
