"""Runs a model call again in the sandbox, to look inside it."""

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..core.gaps import describe, is_out_of_memory
from ..core.torch_internals import TorchDispatchMode, tree_map_only
from ..isolation.barrier import Refused
from ..observe.audit import Audit
from ..observe.measure import Reading, contents_of, dtype_name, resolve
from ..observe.models import Models
from ..observe.operations import OperationWatch
from .ambient import autocast_as
from .blocks import sharding_of
from .memory_limit import NO_ROOM
from .model_call import ModelCall
from .passes import Passes, Seeds
from .peers import GAVE_WAY, TALKS, Job, ReplayPeers, name_of
from .provenance import Operation, Value, is_freed
from .sandbox import Sandbox
from .tracer import Tracer

T = TypeVar("T")
Audits = dict[tuple[ModelCall | None, bool], Audit]


class Observer(Protocol):
    def enter(self, module: Module, args: tuple[Any, ...]) -> None: ...
    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None: ...


@dataclass
class Outcome:
    outputs: list[Value] = field(default_factory=list)
    # The first non-finite gradient of a parameter or an input. The replay ends there.
    bad_gradients: list[Value] = field(default_factory=list)
    absorbed: list[Operation] = field(default_factory=list)
    tested_gradients: dict[str, list[Value]] = field(default_factory=dict)  # see `Tracer`


class _Found(Exception):
    """Ends a backward pass at the first non-finite gradient."""


class Replayer:
    """Runs replays. By default one ends before a lasting side effect or a new memory peak."""

    def __init__(self, models: Models, calls: Callable[[], list[ModelCall]]) -> None:
        """`calls` returns those of the step in progress."""
        self._models = models
        self._calls = calls
        self.peers: ReplayPeers | None = None
        # Applies a what-if that a `Job` describes.
        self.promote: Callable[[str], contextlib.AbstractContextManager[object]]
        self.promote = contextlib.nullcontext
        # Records a call for another rank's profile.
        self.send_tape: Callable[[ModelCall, Job], None] = lambda *_: None
        self._promoted = "[]"
        self._is_joint = self._is_following = self._has_follower_failed = False
        self._audits: Audits | None = None
        self._talking: weakref.WeakSet[ModelCall] = weakref.WeakSet()  # to other ranks, in forward
        self._is_forced = False
        self._limits_memory = True

    @contextlib.contextmanager
    def forced(self, *, by_user: bool) -> Iterator[None]:
        """Lets replays in this block run code whose effects cannot be undone.

        This is for a NaN that is about to reach the weights, and for the user's own requests. Only
        the latter are exempt from the memory limit, and they may always involve other ranks.
        """
        before = self._is_forced, self._limits_memory
        self._is_forced, self._limits_memory = True, not by_user
        try:
            with self.jointly(by_user or self._is_joint):
                yield
        finally:
            self._is_forced, self._limits_memory = before

    @contextlib.contextmanager
    def jointly(self, is_allowed: bool) -> Iterator[None]:
        """Lets replays in this block call on the other ranks, which holds all of them up."""
        before, self._is_joint = self._is_joint, is_allowed
        try:
            yield
        finally:
            self._is_joint = before

    @contextlib.contextmanager
    def promoting(self, layers: str) -> Iterator[None]:
        """Applies a what-if to the replays in this block, on every rank that takes part."""
        before, self._promoted = self._promoted, layers
        try:
            with self.promote(layers):
                yield
        finally:
            self._promoted = before

    @contextlib.contextmanager
    def revisiting(self, calls: list[ModelCall]) -> Iterator[None]:
        """Makes these calls of an earlier step the ones that ranks name to each other."""
        before, self._calls = self._calls, lambda: calls
        try:
            yield
        finally:
            self._calls = before

    def follow(self, job: Job) -> bool:
        """Joins another rank's replay, for its collectives. Returns whether it met NaN or Inf."""
        calls = self._calls()
        if (call := next((it for it in calls if name_of(it, calls) == job.call), None)) is None:
            return False
        before = self._is_forced, self._limits_memory, self._is_following, self._audits
        self._is_forced, self._limits_memory = job.is_forced, job.limits_memory
        self._is_following, self._audits = True, None
        try:
            with self.jointly(True), self.promoting(job.promoted):
                if job.profiler is not None:
                    self.send_tape(call, job)
                    return False
                if job.is_traced:
                    self.trace(call, job.seeds)
                    return False
                dtype = getattr(torch, job.dtype) if job.dtype else None
                outputs, gradients = self.attempt(call, job.seeds, dtype) or ([], [])
        finally:
            self._is_forced, self._limits_memory, self._is_following, self._audits = before
        return any(it.is_harmful for it in outputs) or not all(it.is_finite for it in gradients)

    @contextlib.contextmanager
    def limiting_memory(self, is_limited: bool) -> Iterator[None]:
        before, self._limits_memory = self._limits_memory, is_limited
        try:
            yield
        finally:
            self._limits_memory = before

    @contextlib.contextmanager
    def auditing(self, is_wanted: bool) -> Iterator[Audits]:
        """Makes traces in this block also measure the layers, to save a second replay at a stop.

        Yields the audits, keyed by the call and by whether the replay included backward.
        """
        audits: Audits = {}
        self._audits = audits if is_wanted else None
        try:
            yield audits
        finally:
            self._audits = None

    def trace(self, call: ModelCall, seeds: Seeds | None = None) -> Outcome | None:
        """Replays a call and traces every operation, including backward if `seeds` is given.

        Returns None if the replay fails, with the reason in `call.failure`.
        """
        self._models.name_new_layers()
        # Ranks that left out different weights would not make the same collectives in backward.
        is_alone = not (self._is_joint and self.peers)
        if is_alone and call in self._talking:
            call.failure, call.error, call.needs_force = TALKS, None, False
            return None
        known_finite = _with_finite_gradients(call.module) if seeds == "own" and is_alone else set()

        def work(sandbox: Sandbox, module: Module) -> Outcome:
            outcome = Outcome()
            audit = Audit(self._models) if self._audits is not None and seeds != "small" else None
            tracer = Tracer(sys._getframe(), call.stack, self._models.label, sandbox.collectives)
            call.sent = tracer.sent
            passes = Passes(call, module, tracer)
            passes.run = paused = sandbox.barrier.paused

            def mark_stored() -> None:
                for label, tensor, role in self._models.stored_in(module):
                    tracer.came_from(tensor, functools.partial(Value, role=role, label=label))

            def check(gradient: Tensor) -> None:
                if not Reading(contents_of(gradient)).is_finite:
                    outcome.bad_gradients.append(tracer.value_of(gradient))
                    sandbox.make_way()
                    raise _Found

            paused(mark_stored)
            with sandbox.traced_by(tracer):
                with observed_by([audit] if audit else [], paused):
                    passes.forward()
                if sandbox.has_talked:
                    self._talking.add(call)
                outcome.outputs = [tracer.value_of(output) for output in passes.outputs.values()]
                if seeds:
                    with contextlib.suppress(_Found):
                        passes.backward(seeds, check, without=known_finite, sparing=sandbox.blocks)
            outcome.absorbed, outcome.tested_gradients = tracer.absorbed, tracer.tested_gradients
            if audit and self._audits is not None:
                self._audits[call, seeds is not None] = audit
            return outcome

        job = Job(seeds, is_traced=True)
        outcome = self._replay(call, work, job, backward=seeds is not None)
        while call.failure == GAVE_WAY and not self._is_following:
            outcome = self._replay(call, work, job, backward=seeds is not None)
        if call.error and call.can_spill and self._limits_memory and not self._is_following:
            # Some code does not allow hooks on saved tensors, as torch.func does not.
            call.can_spill = False
            outcome = self._replay(call, work, job, backward=seeds is not None)
        return outcome

    def observe(self, call: ModelCall, *observers: Observer, backward: bool) -> None:
        """Replays a call for observers. One that is a dispatch mode also sees each operation.

        Backward is skipped if it would give only part of the true gradients.
        """
        modes = (it for it in observers if isinstance(it, TorchDispatchMode))
        mode = next(modes, contextlib.nullcontext())

        def work(_: Sandbox, module: Module) -> None:
            passes = Passes(call, module)
            with mode:
                with observed_by(observers):
                    passes.forward()
                if backward and call.has_own_gradients:
                    passes.backward("own", lambda _: None)

        job = Job("own" if backward and call.has_own_gradients else None)
        self._replay(call, work, job, backward=backward)

    def attempt(
        self, call: ModelCall, seeds: Seeds | None, dtype: torch.dtype | None = None
    ) -> tuple[list[Reading], list[Reading]] | None:
        """Replays a call and reads only its outputs and gradients. Much faster than `trace`.

        With `dtype`, the weights and inputs are cast to it, so their gradients have it too.
        """

        def work(_: Sandbox, module: Module) -> tuple[list[Reading], list[Reading]]:
            passes = Passes(call, module, dtype=dtype)
            passes.forward()
            outputs = [Reading(contents_of(output)) for output in passes.outputs.values()]
            gradients: list[Reading] = []
            if seeds:
                passes.backward(seeds, lambda it: gradients.append(Reading(contents_of(it))))
            resolve([*outputs, *gradients])
            return outputs, gradients

        job = Job(seeds, dtype=dtype_name(dtype) if dtype else None)
        readings = self._replay(call, work, job, backward=seeds is not None, dtype=dtype)
        if readings and self._has_follower_failed:  # in its part of the same layers
            readings[1 if seeds else 0].append(Reading(torch.tensor(math.nan, device="cpu")))
        return readings

    def run(
        self,
        call: ModelCall,
        work: Callable[[Passes], T],
        job: Job | None = None,
        *,
        backward: bool,
    ) -> T | None:
        """Lets `work` run a call's passes. Returns None, and sets `call.failure`, if it fails.

        `job` tells the ranks that share its collectives what it does, if more than forward.
        """

        def with_passes(sandbox: Sandbox, module: Module) -> T:
            passes = Passes(call, module)
            passes.blocks = sandbox.blocks
            return work(passes)

        return self._replay(call, with_passes, job or Job(), backward=backward)

    def in_float32(
        self, call: ModelCall, layer: Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]
    ) -> object:
        """Runs one layer in float32 on these arguments. Returns its output, or None on failure."""

        def work(_: Module) -> object:
            args, kwargs = tree_map_only(Tensor, _widened, arguments)
            with torch.no_grad(), autocast_as(dict.fromkeys(call.autocast)):
                return layer(*args, **kwargs)

        with (
            contextlib.suppress(Exception, Refused),
            self._sandbox(call, torch.float32, Job()) as it,
        ):
            return it.run(work, layer)
        return None

    @contextlib.contextmanager
    def _sandbox(self, call: ModelCall, dtype: torch.dtype | None, job: Job) -> Iterator[Sandbox]:
        peers, sharding = self.peers if self._is_joint else None, sharding_of(self._models)
        force, limits = self._is_forced, self._limits_memory
        job = replace(job, promoted=self._promoted, is_forced=force, limits_memory=limits)
        self._has_follower_failed = False
        try:
            with peers.replaying(job, sharding.blocks) if peers else contextlib.nullcontext():
                yield Sandbox(call, dtype, sharding, peers, job)
        finally:
            if peers and not self._is_following:
                self._has_follower_failed = peers.finish(job)

    def _replay(
        self,
        call: ModelCall,
        work: Callable[[Sandbox, Module], T],
        job: Job,
        *,
        backward: bool,
        dtype: torch.dtype | None = None,
    ) -> T | None:
        result = failure = error = None
        with self._sandbox(call, dtype, replace(job, call=name_of(call, self._calls()))) as sandbox:
            sandbox.limit.keeps_spilled = backward
            try:
                result = sandbox.run(functools.partial(work, sandbox))
            except Refused as reason:
                failure = str(reason)
            except Exception as raised:
                # A refusal that passes through autograd's engine may come out as another error.
                failure = sandbox.barrier.refusal or (NO_ROOM if is_out_of_memory(raised) else None)
                if failure is None:
                    failure, error = "the call failed when it was made again", describe(raised)
        # Only now, since this rank may have followed another's replay of the call meanwhile.
        call.failure, call.error, call.needs_force = failure, error, sandbox.barrier.needs_force
        call.changes_state |= sandbox.barrier.journal.has_undone
        return result


def _with_finite_gradients(model: Module | None) -> set[str]:
    """Names the parameters whose gradients are finite. Shards are left out, as they are partial."""
    parameters = () if model is None else model.named_parameters()
    readings = {name: Reading(p.grad) for name, p in parameters if type(p.grad) is Tensor}
    resolve(readings.values())
    return {name for name, reading in readings.items() if reading.is_finite}


def _widened(tensor: Tensor) -> Tensor:
    if is_freed(tensor):
        raise Refused("one of its arguments is a sharded weight")
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=True)


@contextlib.contextmanager
def observed_by(
    observers: Iterable[Observer], run: Callable[..., Any] = lambda work, *args: work(*args)
) -> Iterator[None]:
    """Tells the observers of each module call. `run` makes the calls to them."""

    def leave(observer: Observer, module: Module, _args: object, kwargs: Any, output: Any) -> None:
        run(observer.leave, module, kwargs, output)

    with_kwargs = torch.nn.modules.module._global_forward_hooks_with_kwargs
    with contextlib.ExitStack() as hooks:
        for observer in observers:
            hooks.enter_context(
                register_module_forward_pre_hook(functools.partial(run, observer.enter))
            )
            hook = functools.partial(leave, observer)
            handle = hooks.enter_context(register_module_forward_hook(hook, with_kwargs=True))
            hooks.callback(with_kwargs.pop, handle.id, None)
            if isinstance(observer, Audit):
                operations = OperationWatch(observer.operation)
                operations.start()
                hooks.callback(operations.stop)
        yield
