"""Runs a rank's schedule, forward or backward.

While a step's call runs, the next one's keys arrive, and an earlier one's gradients return. Keys
are sent from where they lie and land where the kernel reads them. Backward fetches them again.
"""

import collections
import contextlib
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from foveate._call import _launch
from foveate._call._operands import Operands
from foveate._call._options import Options
from foveate.distributed import _kernels, _lanes
from foveate.distributed._calls import Call, Kind
from foveate.distributed._kernels import Merger, Result
from foveate.distributed._links import Links, Wait
from foveate.distributed._schedule import Schedule, Step
from foveate.distributed._sums import Inbox, Sum

_HELD_PARTS = 8


class _Job(NamedTuple):
    """A call, with its arguments."""

    call: Call
    inputs: Sequence[Tensor]
    operands: Operands
    options: Options


def _copy_all(pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
    """Fills the first of each pair. On a GPU, contiguous ones share a launch."""
    if pairs:
        torch._foreach_copy_([to for to, _ in pairs], [source for _, source in pairs])


class Passes:
    def __init__(
        self,
        schedule: Schedule,
        links: Links,
        inputs: Sequence[Tensor],
        operands: Operands,
        options: Options,
    ) -> None:
        self._schedule, self._links = schedule, links
        self._operands, self._options = operands, options
        self._q, self._k, self._v = inputs
        if any(step.given for step in schedule.steps):
            self._k, self._v = self._k.contiguous(), self._v.contiguous()
        self._lanes = _lanes.Lanes(self._q.device)

    def forward(self) -> Result:
        result = _kernels.allocate(self._q, self._v)
        parts: dict[int, Result] = {}
        mergers: dict[int, Merger] = collections.defaultdict(lambda: Merger(_HELD_PARTS))

        def launch(index: int, job: _Job) -> None:
            if job.call.kind is Kind.FAR:
                into = parts[index] = _kernels.allocate(job.inputs[0], self._v)
            else:
                into = result.rows(job.call.rows)
            with self._lanes.fork(index):
                _kernels.attend(job.inputs, job.operands, job.options, into)

        def collect(index: int, step: Step) -> None:
            if step.call and step.call.kind is Kind.FAR:
                part = parts.pop(index)
                for piece, rows in self._by_piece(step.call):
                    mergers[piece].add(part.rows(rows))

        self._run(launch, collect)
        for piece, merger in mergers.items():
            into = result.rows(self._schedule.pieces[piece])
            merger.add(into.clone())
            merger.finish(into)
        return result

    def backward(self, result: Result, dout: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """Returns dq, dk and dv, and this rank's share of the gradient of any sinks."""
        dq, dk, dv = (_launch.allocate(x, x.shape) for x in (self._q, self._k, self._v))
        returns = _Returns(self._schedule, self._links, (dk, dv))
        parts: dict[int, list[Tensor]] = {}
        sums: dict[int, Sum] = {}
        dsinks: list[Tensor | None] = []

        def launch(index: int, job: _Job) -> None:
            kind, rows = job.call.kind, job.call.rows
            in_place = (kind is not Kind.FAR, kind is Kind.LOCAL, kind is Kind.LOCAL)
            parts[index] = [
                whole[rows] if final else _launch.allocate(x, x.shape)
                for whole, x, final in zip((dq, dk, dv), job.inputs, in_place, strict=True)
            ]
            arguments = (job.inputs, result.rows(rows), dout[rows], job.operands, job.options)
            with self._lanes.fork(index):
                dsinks.append(_kernels.differentiate(parts[index], *arguments))

        def collect(index: int, step: Step) -> None:
            gradients = parts.pop(index, [])
            returns.start(step, gradients[1:])
            if step.call and step.call.kind is Kind.FAR:
                for piece, rows in self._by_piece(step.call):
                    total = sums.setdefault(piece, Sum(dq[self._schedule.pieces[piece]]))
                    total.add(gradients[0][rows])

        self._run(launch, collect)
        for total in sums.values():
            total.finish()
        returns.finish()
        shares = [x for x in dsinks if x is not None]
        return [dq, dk, dv], sum(shares[1:], shares[0]) if shares else None

    def _run(
        self, launch: Callable[[int, _Job], None], collect: Callable[[int, Step], None]
    ) -> None:
        """Collects each step once its call has ended, while the next ones keep the GPU busy."""
        steps = self._schedule.steps
        running: collections.deque[tuple[int, _Job | None]] = collections.deque()

        def retire() -> None:
            index, _ = running[0]
            self._lanes.join(index)
            running.popleft()
            collect(index, steps[index])

        try:
            with contextlib.closing(self._jobs()) as jobs:
                for index, job in enumerate(jobs):
                    running.append((index, job))
                    if job:
                        launch(index, job)
                    if len(running) == _lanes.COUNT:
                        retire()
            while running:
                retire()
        finally:
            for index, _ in running:
                self._lanes.join(index)

    def _jobs(self) -> Generator[_Job | None, None, None]:
        """One for each step, once its keys are there and the next one's are on their way."""
        steps = self._schedule.steps
        keys, wait = self._fetch(steps[0])
        for index, offsets in enumerate(self._schedule.offsets(self._q.device)):
            call, present, arrival = steps[index].call, keys, wait
            if index + 1 < len(steps):
                keys, wait = self._fetch(steps[index + 1])
            arrival()
            try:
                yield call and self._job(call, present, offsets)
            except GeneratorExit:  # Every rank has a first call, so all were refused alike.
                wait()
                raise

    def _job(self, call: Call, keys: Sequence[Tensor], offsets: Operands) -> _Job:
        left, right = call.window
        options = self._options._replace(causal=False, window_left=left, window_right=right)
        # Sinks count once, and each row is in exactly one call that isn't far.
        operands = offsets if call.kind is Kind.FAR else offsets | self._operands
        keys = keys or (self._k[call.rows], self._v[call.rows])
        return _Job(call, (self._q[call.rows], *keys), operands, options)

    def _fetch(self, step: Step) -> tuple[list[Tensor], Wait]:
        rank, own = self._schedule.rank, (self._k, self._v)
        keys = self.room_for_keys(step.call) if step.call and step.taken else []
        wait = self._links.start(
            [(x.user, mine[x.rows]) for x in step.given if x.user != rank for mine in own],
            [(x.owner, room[x.gathered]) for x in step.taken if x.owner != rank for room in keys],
        )
        _copy_all(
            [
                (room[move.gathered], mine[move.rows])
                for move in step.taken
                if move.owner == rank
                for room, mine in zip(keys, own, strict=True)
            ]
        )
        return keys, wait

    def room_for_keys(self, call: Call) -> list[Tensor]:
        return [_launch.allocate(x, (sum(call.keys), *x.shape[1:])) for x in (self._k, self._v)]

    def _by_piece(self, call: Call) -> list[tuple[int, slice]]:
        """The pieces of a far call, and their rows in it."""
        pieces = {x: self._schedule.pieces[x] for x in self._schedule.pieces_in(call.rows)}
        return [(x, slice(at.start - call.row, at.stop - call.row)) for x, at in pieces.items()]


class _Returns:
    """Takes the gradients of gathered keys back to their owners, as the kernels rounded them."""

    def __init__(self, schedule: Schedule, links: Links, gradients: Sequence[Tensor]) -> None:
        self._rank, self._links = schedule.rank, links
        written = {x for call in schedule.calls(Kind.LOCAL) for x in schedule.pieces_in(call.rows)}
        expected = collections.defaultdict(list)
        for step in schedule.steps:
            for move in step.given:
                expected[move.piece].append(move.rows)
        self._inboxes = {
            piece: [Inbox(x, rows, piece in written) for x in gradients]
            for piece, rows in expected.items()
        }
        self._pending: tuple[Wait, list[Inbox]] = (lambda: None, [])

    def start(self, step: Step, gradients: Sequence[Tensor]) -> None:
        """`gradients` are those of the keys and values of the step's call."""
        sends = [
            (move.owner, x[move.gathered])
            for move in step.taken
            if move.owner != self._rank
            for x in gradients
        ]
        receives, inboxes, own = [], [], []
        for move in step.given:
            for index, inbox in enumerate(self._inboxes[move.piece]):
                inboxes.append(inbox)
                room = inbox.room_for(move.rows)
                if move.user == self._rank:
                    own.append((room, gradients[index][move.gathered]))
                else:
                    receives.append((move.user, room))
        _copy_all(own)
        started = (self._links.start(sends, receives), inboxes)
        self._await()
        self._pending = started

    def finish(self) -> None:
        self._await()
        for inboxes in self._inboxes.values():
            for inbox in inboxes:
                inbox.finish()

    def _await(self) -> None:
        wait, inboxes = self._pending
        wait()
        for inbox in inboxes:
            inbox.note_arrival()
