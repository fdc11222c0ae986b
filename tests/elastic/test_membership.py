"""Node 0's decisions, on seeded sequences of events."""

import itertools
import random

import pytest

from rsdist.launch.membership import FixedMembership, Membership
from rsdist.launch.protocol import FINISHED, JobSpec


def started(count, **settings):
    membership = Membership(JobSpec(count, "localhost", 0, silence=5, **settings))
    membership.node_came("0")
    for number in range(count):
        membership.started(f"0.{number}")
        membership.ready(f"0.{number}", 0, [], 100)
    assert len(membership.advance(0).members) == count
    membership.training(1, None)
    return membership


@pytest.mark.parametrize("seed", range(200))
def test_no_world_has_a_lost_member_or_too_few_and_the_job_ends(seed):
    draw, numbers = random.Random(seed), itertools.count(4)
    least = draw.randint(1, 4)
    membership = started(4, min_ranks=least)
    inside, waiting, view = {f"0.{n}": 1 for n in range(4)}, set(), membership.advance(0)
    for tick in range(300):
        member = draw.choice([*inside] or [None])
        if member and tick < 100 and draw.random() < 0.05:
            del inside[member]
            membership.ended(member, "killed", 137)
            if draw.random() < 0.8:
                membership.started(new := f"0.{next(numbers)}")
                inside[new] = 0
        elif member and member not in waiting:
            if not inside[member] or view.broken or view.joining:
                membership.ready(member, inside[member], [], 100)
                waiting.add(member)
            elif tick > 100:
                membership.done(member, inside[member])
        before, view = view, membership.advance(tick / 100)
        if view.generation > before.generation:
            assert least <= len(view.members) and set(view.members) == waiting & set(inside)
            survivors = [each for each in before.members if each in inside]
            assert view.members[: len(survivors)] == survivors
            inside |= dict.fromkeys(view.members, view.generation)
            waiting.clear()
        if view.outcome:
            break
    assert view.outcome and (view.outcome == FINISHED) == (len(inside) >= least)


@pytest.mark.parametrize(("blamed", "limit"), [([2], 5), ([], 100)])
def test_a_rank_that_does_not_come_is_given_up_and_cannot_come_back(blamed, limit):
    membership = started(3, min_ranks=1)
    for member in ("0.0", "0.1"):
        membership.ready(member, 1, blamed, 100)
    assert membership.advance(limit - 1).generation == 1
    assert membership.advance(limit + 1).dropped == ["0.2"]
    membership.ready("0.2", 1, [0, 1], 100)
    view = membership.advance(limit + 2)
    membership.ready("0.2", 1, [0, 1], 100), membership.done("0.2", 1)
    assert view == membership.advance(limit + 3) and view.members == ["0.0", "0.1"]
    membership.training(2, 1.25)
    line = f"rank 2 left (it did not answer for {limit} s); world size 2, 1.2 s lost"
    assert membership.advance(limit + 4).lines == [line]


def test_nodes_between_the_least_and_the_most():
    membership = Membership(JobSpec(1, "localhost", 0, nodes=3, min_nodes=2, min_ranks=2))

    def come(node, now):
        membership.node_came(node), membership.started(f"{node}.0")
        membership.ready(f"{node}.0", 0, [], 100)
        return membership.advance(now)

    assert not come("0", 50).members and not come("1", 51).members
    assert membership.advance(53).members == ["0.0", "1.0"]
    assert come("2", 54).joining and come("3", 55).dropped == ["3"]
    membership.node_went("1", "has left"), membership.node_went("2", "has left")
    assert membership.advance(56).outcome == "rank 1 left (node 1 has left), too few ranks remain"


def test_the_loss_of_all_ranks_at_once_is_said_then_and_at_the_end():
    membership = started(1, min_ranks=1)
    membership.ended("0.0", "killed", 137), membership.started("0.1")
    membership.ready("0.1", 0, [], 100), membership.advance(1), membership.training(2, None)
    line = membership.advance(2).lines[-1]
    membership.done("0.1", 2)
    assert line.startswith("all ranks were lost at once") and membership.advance(3).lines == [line]


def test_a_rank_that_has_long_returned_is_named_once():
    membership = started(2, min_ranks=1)
    membership.done("0.1", 1)
    lines = [line for now in range(20) for line in membership.advance(now).lines]
    assert lines == ["train has returned on rank 1, and not yet on the others"]


@pytest.mark.parametrize("seed", range(30))
def test_a_fixed_job_starts_all_ranks_again_until_none_fails_or_no_restart_is_left(seed):
    draw = random.Random(seed)
    most, sizes = draw.randint(0, 3), [draw.randint(1, 3) for _ in range(3)]
    membership = FixedMembership(JobSpec(1, "localhost", 0, nodes=3, max_restarts=most))
    numbers = [0, *draw.sample([1, 2], 2)]
    for node, number in enumerate(numbers):
        assert not membership.advance(0).members
        membership.node_came(str(node), number, sizes[number])
    members = [f"{numbers.index(n)}.{slot}" for n in range(3) for slot in range(sizes[n])]
    for attempt in range(most + 1):
        view = membership.advance(attempt)
        assert (view.generation, view.members, view.broken) == (attempt + 1, members, False)
        failed = draw.sample(range(len(members)), draw.randint(0, 2))
        for rank in failed:
            membership.ended(members[rank], "it failed", 10 + rank)
        for node in draw.sample("012", 3):
            assert membership.advance(attempt).generation == attempt + 1
            own = [{"rank": r, "code": 10 + r} for r in failed if members[r][0] == node]
            membership.settled(node, own[:1])
        if not failed:
            break
    view = membership.advance(most)
    assert view.outcome and view.status == (10 + failed[0] if failed else 0)


@pytest.mark.parametrize("order", [*itertools.permutations("0123")], ids="".join)
@pytest.mark.parametrize("policy", [Membership, FixedMembership])
def test_the_node_at_the_masters_address_is_node_0_however_late_it_speaks(policy, order):
    membership = policy(JobSpec(1, "localhost", 0, nodes=3))
    for node in order:
        membership.node_came(node)
    view = membership.advance(0)
    assert view.nodes["0"] == 0 and len({*view.nodes.values()}) == 3
    assert view.dropped == [[node for node in order if node != "0"][-1]]
