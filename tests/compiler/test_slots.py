"""Whose compile may begin."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from outboard_server.compiler.slots import SlotRequest, Slots


def claim(slots, token, session, count=1):
    claims = [SlotRequest(token, session) for _ in range(count)]
    for each in claims:
        slots.add(each)
    return claims


def granted(claims):
    return sum(each.granted.done() for each in claims)


def test_one_session_gets_the_cores_and_another_still_begins_at_once():
    slots = Slots(cores=4)
    assert granted(claim(slots, "a", 1, 100)) == 4
    assert granted(claim(slots, "a", 2, 100)) == 2


def test_each_token_leaves_half_of_what_it_finds():
    slots = Slots(cores=64)
    assert [granted(claim(slots, token, 1, 100)) for token in "abcdefg"] == [16, 8, 4, 2, 1, 1, 0]


def test_a_freed_slot_goes_to_whoever_has_fewest():
    slots = Slots(cores=64, total=4)
    greedy, modest = claim(slots, "a", 1, 10), claim(slots, "a", 2)
    slots.remove(greedy[0])
    assert (granted(greedy[1:]), granted(modest)) == (1, 1)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)) | st.integers(0), max_size=80))
def test_limits_hold_and_everybody_is_served(steps):
    slots, claims = Slots(cores=3, total=8), []
    for step in steps:
        if isinstance(step, tuple):
            claims += claim(slots, *step)
        elif claims:
            slots.remove(claims.pop(step % len(claims)))
        running = [(each.token, each.session) for each in claims if each.granted.done()]
        assert len(running) <= 8
        assert all(count <= 4 for count in Counter(token for token, _ in running).values())
        assert all(count <= 3 for count in Counter(running).values())
    while claims:
        claims.remove(done := next(each for each in claims if each.granted.done()))
        slots.remove(done)
    assert granted(claim(slots, "a", 0, 9)) == 3
