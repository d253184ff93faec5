"""Runs batches inside a worker: join the requests, run once, split the outputs."""

import contextlib
import logging
import time

from lowbit.bundle.reader import open_bundle
from lowbit.bundle.samples import make_inputs
from lowbit.errors import InferenceError
from lowbit.runtime.batching import Tensors, batching_for
from lowbit.runtime.session import Session, reason_to_distrust_batching
from lowbit.workers.messages import Batch, BatchResult, Failure, Load
from lowbit.workers.placement import PlacedVariables

_log = logging.getLogger(__name__)


class Executor:
    def __init__(self, load: Load) -> None:
        bundle = open_bundle(load.bundle_path, verify=False)  # the server verified its private copy
        self._session = Session(bundle, threads=load.threads)
        self.reason_not_to_batch = reason_to_distrust_batching(bundle)
        self._batching = None if self.reason_not_to_batch else batching_for(bundle.manifest)
        self._max_output_bytes = load.max_output_bytes
        self.variables = PlacedVariables(bundle)
        if bundle.manifest.samples:
            with contextlib.suppress(InferenceError):
                feeds = make_inputs(bundle.manifest.inputs, bundle.manifest.samples)
                self._session.run(feeds, None, self.variables.for_run())

    def run(self, batch: Batch) -> BatchResult:
        """Runs a batch. If the joined run fails, each member runs alone, so that only the bad ones fail."""
        started = time.perf_counter()
        members: list[Tensors | Failure] = []
        if self._batching is not None and len(batch.members) > 1:
            outputs = self._run(self._batching.join(batch.members), batch.outputs)
            if not isinstance(outputs, Failure):
                members += self._batching.split(outputs, batch.members) or ()
        members = members or [self._run(feeds, batch.outputs) for feeds in batch.members]
        return BatchResult(members, time.perf_counter() - started)

    def _run(self, feeds: Tensors, names: tuple[str, ...]) -> Tensors | Failure:
        try:
            outputs = self._session.run(feeds, names, self.variables.for_run())
        except InferenceError as error:
            return Failure(str(error), bad_input=True)
        except MemoryError:
            return Failure("The worker ran out of memory; send smaller inputs.", bad_input=True)
        except Exception as error:
            _log.exception("Inference failed")
            return Failure(f"{type(error).__name__}: {error}")
        for name, value in outputs.items():
            if value.nbytes > self._max_output_bytes:
                return Failure(
                    f"Output {name!r} takes {value.nbytes} bytes and the limit is {self._max_output_bytes};"
                    " send smaller inputs or raise --max-tensor-bytes.",
                    bad_input=True,
                )
        return outputs
