"""Pairs each send with a receive, by source and tag.

A sender offers; the receiver takes one matched offer at a time and answers; only then does the
sender's thread start on it. Neither thread ever waits for a rank that has not committed itself, so
no order of sends and receives can deadlock.

In shared memory a small offer is a letter that holds its data, and the thread that waits for it
fetches it. Where no thread waits, the sender knocks over the mesh.
"""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from rsdist.backends import metadata
from rsdist.backends.base import BaseBackend
from rsdist.backends.buffers import Buffer, copy
from rsdist.backends.shm.eager_queue import LARGEST_LETTER
from rsdist.control.worker import Worker
from rsdist.engine.packed_tree import PackedTree, byte_sizes
from rsdist.engine.transfer import Offer, Transfer
from rsdist.errors import DistError, MismatchError, NotInitializedError

_PATIENCE_AT_CLOSE = 2.0
_SECONDS_BETWEEN_TRIES = 0.002

Match = tuple[Transfer, Offer]


class Matcher:
    def __init__(self, backend: BaseBackend) -> None:
        self._backend, self._peers, self._letterbox = backend, backend.peers, backend.letterbox
        self._lock, self._listening = threading.Lock(), threading.Lock()
        # An offer over the mesh has a negative number, and a letter that of its envelope.
        self._numbers = itertools.count(-1, -1)
        self._sends: dict[int, Transfer] = {}
        self._receives: list[Transfer] = []
        self._offers: list[Offer] = []
        self._unfinished: set[Transfer] = set()
        self._closed = False
        self._sender, self._receiver = Worker("sends"), Worker("receives")
        self._peers.subscribe("offer", self._on_offer)
        self._peers.subscribe("answer", self._on_answer)
        self._peers.subscribe("knock", lambda *_: self._fetch(self._receiver))
        self._peers.control.chores.append(self._expire)

    def send(self, packed_tree: PackedTree, dst: int, tag: int) -> Transfer:
        transfer = self._begin("send", packed_tree, dst, tag)
        facts = tag, packed_tree.signature, packed_tree.outline(), transfer.site
        # Outside the lock, which the mesh's thread needs.
        if self._backend.platform is None and packed_tree.is_ready():
            transfer.cargo = packed_tree.pack(None)
        else:
            packed_tree.keep()
        try:
            with self._lock:
                self._admit(transfer)
                if (number := self._mail(transfer, facts)) is not None:
                    transfer.may_knock = True
                else:
                    number = next(self._numbers)
                self._sends[number] = transfer
            if number < 0:
                self._peers.post([dst], "offer", [number, *facts])
        except BaseException as error:
            self._break_off(error)
            raise
        return transfer

    def recv(self, packed_tree: PackedTree | None, src: int | None, tag: int) -> Transfer:
        transfer = self._begin("recv", packed_tree, src, tag)
        try:
            with self._lock:
                self._admit(transfer)
                if offer := next(filter(transfer.accepts, self._offers), None):
                    self._offers.remove(offer)
                    if offer.letter is None:
                        self._start((transfer, offer), self._receiver)
                else:
                    self._receives.append(transfer)
            if offer and offer.letter:
                self._start((transfer, offer), None)
            elif self._letterbox and not offer:
                self._letterbox.ask_for_knocks(True)
                self._fetch(None)
        except BaseException as error:
            self._break_off(error)
            raise
        return transfer

    def receive_at_once(self, packed_tree: PackedTree, src: int | None, tag: int) -> bool:
        """Fills a dense packed_tree if the very next letter of `src` is for it, and comes promptly."""
        letterbox, out = self._letterbox, packed_tree.storage
        if not letterbox or src not in letterbox.neighbours or out is None:
            return False
        if self._receives or self._offers or out.size > LARGEST_LETTER or not letterbox.expect(src):
            return False
        try:
            with self._lock:
                busy = self._receives or self._offers or self._closed or self._peers.failure
                letter = None if busy else letterbox.peek(src)
                if not letter or metadata.decode(letter.label)[0][:2] != (
                    tag,
                    packed_tree.signature,
                ):
                    return False
                letterbox.take(letter)
            out.data[:] = letter.contents
            letterbox.answer(letter, None)
        except BaseException as error:
            self._break_off(error)
            raise
        return True

    def close(self) -> None:
        self._await_all()
        self._peers.control.chores.remove(self._expire)
        self._closed = True
        self._drop(lambda _: NotInitializedError("The group was destroyed before a match came."))
        if not self._await_all():
            self._peers.abandon("a transfer", SystemExit("the group was closed"))
        self._sender.close()
        self._receiver.close()

    def _begin(
        self, what: str, packed_tree: PackedTree | None, peer: int | None, tag: int
    ) -> Transfer:
        self._peers.raise_if_failed(what)
        near = self._letterbox and (peer is None or peer in self._letterbox.neighbours)
        return Transfer(self._peers, what, packed_tree, peer, tag, self._attend if near else None)

    def _admit(self, transfer: Transfer) -> None:
        if self._closed:
            raise NotInitializedError(f"{transfer.what} cannot run: its group has been destroyed.")
        self._unfinished.add(transfer)

    def _break_off(self, cause: BaseException) -> None:
        """Ends the group, since an interrupt while pairing may have lost a message."""
        if not self._closed:
            self._peers.abandon("a transfer", cause)
            for transfer in [*self._unfinished]:
                self._end(transfer, None, self._peers.failure)

    def _mail(self, transfer: Transfer, facts: Any) -> int | None:
        letterbox, dst = self._letterbox, transfer.peer
        if not letterbox or dst not in letterbox.neighbours or transfer.cargo is None:
            return None
        if any(number < 0 and send.peer == dst for number, send in self._sends.items()):
            return None  # A letter would overtake that offer.
        return letterbox.mail(dst, metadata.encode(facts), transfer.cargo)

    def _attend(self, transfer: Transfer, seconds: float | None) -> None:
        """Fetches letters and answers until the transfer ends, or `seconds` have passed."""
        letterbox = self._letterbox
        assert letterbox is not None
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        patient = seconds == 0
        letterbox.ask_for_knocks(False)
        try:
            self._fetch(None)
            while transfer in self._unfinished:
                if patient and transfer.may_knock and letterbox.wants_knocks(transfer.peer):
                    transfer.may_knock = False
                    self._peers.post([transfer.peer], "knock")
                if time.monotonic() >= deadline:
                    return
                patient = not self._listen(transfer, patient) or patient
                self._fetch(None)
        finally:
            letterbox.ask_for_knocks(bool(self._receives))

    def _listen(self, transfer: Transfer, sleep: bool) -> bool:
        """Waits a moment for news, and says whether there may be some."""
        if not (self._letterbox and self._listening.acquire(False)):
            transfer.sleep(_SECONDS_BETWEEN_TRIES)
            return False
        try:
            # Checked with the lock held, so that `_end` cannot miss this listener.
            return transfer not in self._unfinished or self._letterbox.listen(sleep)
        finally:
            self._listening.release()

    def _fetch(self, worker: Worker | None) -> None:
        """Opens the letters that have a receive, on `worker` or else on this thread."""
        if self._letterbox is None:
            return
        try:
            with self._lock:
                matches = [self._match(Offer.of(letter)) for letter in self._letterbox.letters()]
                answered = [(self._sends.pop(n, None), why) for n, why in self._letterbox.answers()]
            for transfer, refusal in answered:
                if transfer:
                    self._end(transfer, None, self._refused(refusal, transfer.peer))
            for match in filter(None, matches):
                self._start(match, worker)
        except BaseException as error:
            self._break_off(error)
            raise

    def _match(self, offer: Offer) -> Match | None:
        for transfer in self._receives:
            if transfer.accepts(offer):
                self._receives.remove(transfer)
                return transfer, offer
        self._offers.append(offer)
        return None

    def _on_offer(self, src: int, body: list[Any]) -> None:
        self._fetch(self._receiver)  # Its sender's earlier letters come first.
        with self._lock:
            if match := self._match(Offer(src, *metadata.frozen(body))):
                self._start(match, self._receiver)

    def _on_answer(self, dst: int, body: list[Any]) -> None:
        number, refusal = body
        with self._lock:
            if transfer := self._sends.pop(number, None):
                self._sender.submit(lambda: self._attempt(transfer, self._send, dst, refusal))

    def _start(self, match: Match, worker: Worker | None) -> None:
        transfer, offer = match
        if worker:
            worker.submit(lambda: self._attempt(transfer, self._receive, offer))
        else:
            self._attempt(transfer, self._receive, offer)

    def _attempt(self, transfer: Transfer, step: Callable[..., Any], *arguments: Any) -> None:
        try:
            self._peers.raise_if_failed(transfer.what)
            with jax.enable_x64() if self._backend.platform else contextlib.nullcontext():
                result = step(transfer, *arguments)
        except Exception as error:
            if not isinstance(error, MismatchError):
                self._peers.abandon(transfer.what, error)
            self._end(transfer, None, error)
        else:
            self._end(transfer, result, None)

    def _send(self, transfer: Transfer, dst: int, refusal: str | None) -> None:
        if error := self._refused(refusal, dst):
            raise error
        if dst != self._peers.rank:
            self._backend.send(transfer.packed(self._backend.platform), dst)

    def _receive(self, transfer: Transfer, offer: Offer) -> Any:
        target, refusal = transfer.packed_tree, transfer.refusal(offer)
        if error := self._refused(refusal, offer.src):
            self._answer(offer, refusal)
            raise error
        out = target.storage if target else None
        if (ready := self._at_hand(offer)) is not None:
            packed = copy(ready, out)
            self._answer(offer, None)
        else:
            self._answer(offer, None)
            packed = self._backend.recv(sum(byte_sizes(offer.signature)), offer.src, out)
        transfer.source = self._peers.members[offer.src]
        if target:
            return target.unpack(packed)
        return PackedTree.from_outline(offer.outline, "recv: tensor").unpack_like(
            packed, offer.signature
        )

    def _at_hand(self, offer: Offer) -> Buffer | None:
        if offer.letter:
            return np.asarray(offer.letter.contents)
        if offer.src == self._peers.rank:
            return self._sends[offer.number].packed(self._backend.platform)
        return None

    def _answer(self, offer: Offer, refusal: str | None) -> None:
        if offer.letter and self._letterbox:
            self._letterbox.answer(offer.letter, refusal)
        else:
            self._peers.post([offer.src], "answer", [offer.number, refusal])

    def _refused(self, refusal: str | None, peer: Any) -> MismatchError | None:
        if not refusal:
            return None
        return MismatchError(refusal, {self._peers.members[r] for r in (self._peers.rank, peer)})

    def _end(self, transfer: Transfer, result: Any, error: BaseException | None) -> None:
        transfer.end(result, error)
        self._unfinished.discard(transfer)
        if self._letterbox and self._listening.locked():
            self._letterbox.wake()

    def _await_all(self) -> bool:
        deadline = time.monotonic() + _PATIENCE_AT_CLOSE
        return all(t._ends_within(max(deadline - time.monotonic(), 0)) for t in [*self._unfinished])

    def _expire(self) -> None:
        """Ends the waits for a match that have become vain. The mesh calls this now and then."""
        if self._sends or self._receives:
            self._fetch(self._receiver)
            self._drop(Transfer.verdict)

    def _drop(self, verdict: Callable[[Transfer], DistError | None]) -> None:
        with self._lock:
            waiting = [*self._sends.values(), *self._receives]
            ended = {transfer: error for transfer in waiting if (error := verdict(transfer))}
            self._sends = {n: t for n, t in self._sends.items() if t not in ended}
            self._receives = [t for t in self._receives if t not in ended]
        for transfer, error in ended.items():
            self._end(transfer, None, error)
