"""The eager protocol: a small message is copied out at once, and fetched by whoever waits for it.

Where no thread of the receiver waits, the sender wakes it over the control channel. Large messages,
and those between machines, are offered in the ordinary way.
"""

import math
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rsdist.backends import metadata
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, Out, copy
from rsdist.backends.messenger import Listener, Message, Messenger, Offer, Task
from rsdist.backends.shm.eager_queue import LARGEST, EagerMessage, EagerQueue

_SECONDS_BETWEEN_TRIES = 0.002


class EagerMessenger(Messenger):
    def __init__(self, backend: BaseBackend, listener: Listener, queue: EagerQueue) -> None:
        super().__init__(backend, listener)
        self._queue, self._listening = queue, threading.Lock()
        self._in_buffers: dict[int, Message] = {}
        self._may_wake: set[Message] = set()

    def start(self) -> None:
        super().start()
        self._peers.subscribe("wake up", lambda *_: self.poll(inline=False))

    def offer(self, message: Message, label: Any) -> None:
        dst = message.peer
        if dst in self._queue.neighbours and message.ready is not None:
            text = metadata.encode(label)
            with self._lock():
                # It must not overtake an offer that is still on the control channel.
                number = None if self._offers_to[dst] else self._queue.put(dst, text, message.ready)
                if number is not None:
                    self._in_buffers[number] = message
                    self._may_wake.add(message)
                    return
        super().offer(message, label)

    def run_receive(self, offer: Offer, receive: Task) -> None:
        if isinstance(offer.handle, EagerMessage):
            receive()
        else:
            super().run_receive(offer, receive)

    def accept(self, offer: Offer, size: int, out: Out) -> Buffer:
        if not isinstance(offer.handle, EagerMessage):
            return super().accept(offer, size, out)
        received = copy(np.asarray(offer.handle.contents), out)
        self._queue.answer(offer.handle, None)
        return received

    def refuse(self, offer: Offer, why: str) -> None:
        if isinstance(offer.handle, EagerMessage):
            self._queue.answer(offer.handle, why)
        else:
            super().refuse(offer, why)

    def receive_at_once(self, src: int | None, wanted: Callable[[Any], bool], out: Buffer) -> bool:
        queue = self._queue
        if src not in queue.neighbours or out.size > LARGEST or not queue.expect(src):
            return False
        try:
            with self._lock():
                message = queue.peek(src)
                if not (message and wanted(metadata.decode(message.label)[0])):
                    return False
                queue.take(message)
            out.data[:] = message.contents
            queue.answer(message, None)
        except BaseException as error:
            self._listener.on_interrupt(error)
            raise
        return True

    def wait(self, message: Message, seconds: float | None) -> None:
        queue, peer = self._queue, message.peer
        if peer is not None and peer not in queue.neighbours:
            return super().wait(message, seconds)
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        is_slow = seconds == 0
        queue.ask_for_wakeups(False)
        try:
            self._fetch(inline=True)
            while not message.has_ended():
                if is_slow and message in self._may_wake and queue.wants_wakeups(peer):
                    self._may_wake.discard(message)
                    self._peers.post([peer], "wake up")
                if time.monotonic() >= deadline:
                    return
                is_slow = not self._listen(message, sleep=is_slow) or is_slow
                self._fetch(inline=True)
        finally:
            queue.ask_for_wakeups(self._listener.expects_offers())

    def poll(self, inline: bool) -> None:
        if inline:
            self._queue.ask_for_wakeups(True)
        self._fetch(inline)

    def wake(self) -> None:
        if self._listening.locked():
            self._queue.wake()

    def _listen(self, message: Message, sleep: bool) -> bool:
        """Waits a moment for news, and says whether there may be some."""
        if not self._listening.acquire(False):
            message.sleep(_SECONDS_BETWEEN_TRIES)
            return False
        try:
            # Checked with the lock held, so that `wake` cannot miss this listener.
            return message.has_ended() or self._queue.listen(sleep)
        finally:
            self._listening.release()

    def _fetch(self, inline: bool) -> None:
        listener, receives, sends = self._listener, [], []
        try:
            with self._lock():
                for message in self._queue.take_all():
                    offer = Offer(message.src, metadata.decode(message.label)[0], message)
                    receives.append(listener.on_offer(offer))
                for number, refusal in self._queue.answers():
                    self._may_wake.discard(sent := self._in_buffers.pop(number))
                    sends.append(listener.on_answer(sent, refusal, None))
            for complete in filter(None, sends):
                complete()
            for receive in filter(None, receives):
                receive() if inline else self._receiver.submit(receive)
        except BaseException as error:
            listener.on_interrupt(error)
            raise
