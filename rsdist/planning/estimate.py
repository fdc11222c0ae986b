"""Puts a clock to the explanation of a step on GPUs."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from rsdist.hlo.schedule import Schedule
from rsdist.planning import findings, timeline
from rsdist.planning.cards import CARDS, Card, card_of
from rsdist.planning.compile_only import network_gbit_of
from rsdist.planning.explanation import Explanation
from rsdist.planning.findings import at, duration
from rsdist.planning.network import Traffic
from rsdist.planning.replay import Event, replay
from rsdist.planning.sites import Site
from rsdist.table import size_text


def add_estimate(
    plain: Explanation, device: Any, schedule: Schedule, found: list[Site], traffic: list[Traffic]
) -> Explanation:
    """`plain` with times. It has a row for each of the sites that were `found`."""
    if (card := card_of(device.device_kind)) is None:
        known = ", ".join(CARDS)
        plain._findings = (f"There is no estimate of time for {device.device_kind}, only {known}.",)
        return plain
    sites, gbit = {site.instruction.id: site for site in found}, network_gbit_of(device)
    seconds = {
        id_: card.collective_seconds(
            site.operation,
            site.group_size,
            sent.machines,
            site.link_bytes,
            8e-9 * sent.by_gpu / gbit,
        )
        for (id_, site), sent in zip(sites.items(), traffic, strict=True)
    }
    step = replay(schedule, card.kernel_seconds, seconds)
    waits = [each for each in step.events if each.kind == "waiting"]
    waited = collections.defaultdict(float, {each.instruction.id: each.seconds for each in waits})
    timed = Explanation(
        dataclasses.replace(row, seconds=seconds[id_], waiting_seconds=waited[id_])
        for row, id_ in zip(plain, sites, strict=True)
    )
    vars(timed).update(vars(plain))
    timed.seconds = step.seconds
    timed.waiting_seconds = sum(each.seconds * each.times for each in waits)
    timed.flops = round(sum(each.work.flops * each.times for each in step.events))
    unpriced = [each for each in step.events if each.work.unknown]
    names = (each.work.unknown + at(schedule.source(each.instruction)) for each in unpriced)
    timed.unknown = tuple(dict.fromkeys(names))

    def describe(event: Event) -> str:
        site = sites.get(event.instruction.id)
        what = f"{event.kind}: {site.operation}" if site else event.kind
        source = site.context.source if site else schedule.source(event.instruction)
        return f"{what}{at(source)}, {duration(event.seconds)}"

    timed._findings = (
        *_time(timed, card, gbit),
        *findings.limits(schedule, step.events, sites),
        *findings.settings(schedule, card, step.events, sites),
        *_memory(timed, card),
    )
    timed._timeline = timeline.as_svg(step.events, describe)
    return timed


def _time(table: Explanation, card: Card, gbit: float) -> Iterator[str]:
    seconds, waiting = (duration(each or 0) for each in (table.seconds, table.waiting_seconds))
    about = "at least" if table.unknown else "about"
    yield f"By estimate, a step takes {about} {seconds} on {card.name}, and waits for {waiting}."
    if table.unknown:
        yield f"That is a lower bound: there is no price for {'; '.join(table.unknown)}."
    if table.network_bytes:
        yield f"A machine sends {size_text(table.network_bytes)}, at {gbit:g} Gbit/s for each GPU."


def _memory(table: Explanation, card: Card) -> Iterator[str]:
    if (table.memory_bytes or 0) > card.memory_bytes:
        yield f"It does not fit in the {size_text(card.memory_bytes)} of a device."
    by_source = collections.Counter[str]()
    for buffer in table.largest:
        by_source[buffer.source or "the compiler"] += buffer.bytes
    if largest := [f"{source} ({size_text(size)})" for source, size in by_source.most_common(3)]:
        yield f"At its peak, memory goes most to {', '.join(largest)}."
    if any(row.operation.endswith("all_to_all") for row in table):
        yield "For a job's first all-to-all, NCCL takes about 3 GB more, outside XLA's pool."
