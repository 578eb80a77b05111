"""The helper process that sends the calls, and stamps each arrival."""

import asyncio
import gc
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

from decodescope.backends.server.link.exchange import Exchange, connect, why_not_connected
from decodescope.backends.server.link.helper import Pipes, run_helper
from decodescope.backends.server.link.messages import (
    END,
    SENT,
    Batch,
    Call,
    Cancel,
    Event,
    Job,
    Message,
    NextTurn,
)

_BATCH_SECONDS = 0.05
_POLL_SECONDS = 0.5
_POLL_PATIENCE_SECONDS = 2
# The event loop's timers count whole milliseconds.
_TIMER_MS = 1
# For each connection of a first wave, so that the server's accepting them all is no part of TTFT.
_ACCEPT_MS = 0.4


class _Run:
    # How long before a call is due its connection is opened, so that no handshake counts as TTFT.
    lead_ms = 10.0

    def __init__(self, job: Job, pipes: Pipes) -> None:
        self._job, self._pipes, self._start = job, pipes, time.perf_counter()
        # Of the calls that others wait for.
        self._endings = {
            call.after: asyncio.Event() for call in job.calls if call.after is not None
        }
        self._events: list[Event] = []
        self._open: dict[int, Exchange] = {}
        # By the number of the call that each follows.
        self._turns: dict[int, asyncio.Future[NextTurn]] = defaultdict(asyncio.Future)
        self._polls, self._ticked_ms = 0, 0.0
        self._task = asyncio.create_task(self._run())
        self._task.add_done_callback(self._finish)
        self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._tick)

    def cancel(self, call: int | None) -> None:
        if call is None:
            self._task.cancel()
        elif (exchange := self._open.get(call)) and not exchange.ended.done():
            exchange.ended.set_result("")

    def continue_with(self, turn: NextTurn) -> None:
        # A job that was given up has cancelled its wait.
        if not self._turns[turn.after].done():
            self._turns[turn.after].set_result(turn)

    def _now_ms(self) -> float:
        return (time.perf_counter() - self._start) * 1000

    def _tick(self) -> None:
        due_ms, self._ticked_ms = self._ticked_ms + 1000 * _BATCH_SECONDS, self._now_ms()
        self._send(lag_ms=max(0, self._ticked_ms - due_ms))
        self._timer = asyncio.get_running_loop().call_later(_BATCH_SECONDS, self._tick)

    def _finish(self, task: asyncio.Task[None]) -> None:
        self._timer.cancel()
        if not task.cancelled() and (error := task.exception()):
            sys.excepthook(type(error), error, error.__traceback__)
            os._exit(1)
        lag_ms = max(0, self._now_ms() - self._ticked_ms - 1000 * _BATCH_SECONDS)
        self._send(lag_ms, is_last=True)

    def _send(self, lag_ms: float | None, is_last: bool = False) -> None:
        self._pipes.send(Batch(self._now_ms(), self._events, is_last, lag_ms))
        self._events.clear()

    async def _run(self) -> None:
        await self._poll()
        async with asyncio.TaskGroup() as polling:
            poller = polling.create_task(self._keep_polling())
            async with asyncio.TaskGroup() as group:
                await self._launch(group)
            poller.cancel()
        await self._poll()

    async def _launch(self, group: asyncio.TaskGroup) -> None:
        calls = enumerate(self._job.calls)
        if self._job.concurrency:
            count = min(self._job.concurrency, len(self._job.calls))
            start_ms = self._now_ms() + _ACCEPT_MS * (count - 1)
            for _ in range(count):
                group.create_task(self._one_after_another(calls, start_ms))
            return
        zero_ms = self._now_ms() + self.lead_ms
        for number, call in calls:
            await self._wait_until(zero_ms + call.due_ms - self.lead_ms)
            group.create_task(self._converse(number, call, zero_ms + call.due_ms, is_due=True))

    async def _one_after_another(self, calls: Iterator[tuple[int, Call]], start_ms: float) -> None:
        for number, call in calls:
            await self._converse(number, call, start_ms, is_due=False)

    async def _converse(self, number: int, call: Call, moment_ms: float, is_due: bool) -> None:
        """A call, and the turns that follow it."""
        if call.after is not None and not self._endings[call.after].is_set():
            await self._endings[call.after].wait()
            is_due = False
        await self._exchange(number, call, moment_ms, is_due)
        if number in self._endings:
            self._endings[number].set()
        while call.is_continued:
            # The client needs the answer to write the next turn, so it is not kept waiting.
            self._send(lag_ms=None)
            turn = await self._turns[number]
            del self._turns[number]
            if not turn.call:
                return
            number, call = turn.number, turn.call
            await self._wait_until(call.due_ms - self.lead_ms)
            await self._exchange(number, call, call.due_ms, is_due=False)

    async def _keep_polling(self) -> None:
        while self._job.poll:
            await asyncio.sleep(_POLL_SECONDS)
            await self._poll()

    async def _poll(self) -> None:
        if self._job.poll:
            self._polls += 1
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_PATIENCE_SECONDS):
                    await self._exchange(-self._polls, self._job.poll, 0, is_due=False)

    async def _wait_until(self, moment_ms: float) -> None:
        while (wait_ms := moment_ms - self._now_ms()) > _TIMER_MS:
            await asyncio.sleep(max(wait_ms - _TIMER_MS, _TIMER_MS) / 1000)

    async def _exchange(self, number: int, call: Call, moment_ms: float, is_due: bool) -> None:
        """It is sent no earlier than that moment."""
        exchange = Exchange(number, call.max_bytes, self._now_ms, self._events.append)
        try:
            transport = await self._connect(exchange)
        except OSError as error:
            self._events.append((number, self._now_ms(), END, why_not_connected(error)))
            return
        try:
            await self._wait_until(moment_ms)
            self._open[number], sent_ms = exchange, self._now_ms()
            if not transport.is_closing():
                transport.write(call.request)
            # A call that is late counts from when it was due, or delay here would flatter.
            self._events.append(
                (number, sent_ms, SENT, min(sent_ms, moment_ms) if is_due else sent_ms)
            )
            problem = await exchange.ended
            self._events.append((number, self._now_ms(), END, problem))
        finally:
            self._open.pop(number, None)
            transport.abort()

    async def _connect(self, exchange: Exchange) -> asyncio.Transport:
        began_ms = self._now_ms()
        transport = await connect(self._job.endpoint, exchange)
        _Run.lead_ms = min(10 + 3 * (self._now_ms() - began_ms), 1000)
        return transport


async def _serve() -> None:
    pipes, run = Pipes(Message), None
    while True:
        if isinstance(message := await pipes.inbox.get(), Job):
            # A collection would walk all the calls, and make the stamps late meanwhile.
            gc.freeze()
            run = _Run(message, pipes)
        elif run and isinstance(message, Cancel):
            run.cancel(message.call)
        elif run:
            run.continue_with(message)


def main() -> None:
    run_helper(_serve)


if __name__ == "__main__":
    main()
