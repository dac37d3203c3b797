"""A reader spins only while that pays. Time here passes only as the test says."""

from outboard_proto import spinning

TICK = 10e-6


class Reader:
    def __init__(self):
        self.now = self.due = self.looks = 0
        self.spinner = spinning.Spinner(self.look, lambda: self.now)

    def look(self):
        self.now, self.looks = self.now + TICK, self.looks + 1
        return self.now >= self.due

    def spins(self, wait):
        self.due, self.looks = self.now + wait, 0
        self.spinner.spin()
        assert self.looks <= spinning.SPIN_SECONDS / TICK + 2
        self.now = max(self.now, self.due)
        self.spinner.woke()
        return self.looks > 0


def test_it_spins_after_a_quick_answer_and_once_at_most_into_a_silence():
    reader = Reader()
    waits = [50e-6, 50e-6, 50e-6, 10, 10, 10, 0.04]
    assert [reader.spins(wait) for wait in waits] == [False, True, True, True, False, False, False]


def test_spins_that_find_nothing_become_rare_until_they_pay_again():
    reader = Reader()
    assert sum(reader.spins(300e-6) for _ in range(1000)) < 15
    assert all([reader.spins(50e-6) for _ in range(400)][spinning.LONGEST_REST :])


def test_readers_that_take_turns_leave_each_other_the_gil():
    readers = [Reader(), Reader()]
    assert not any(reader.spins(50e-6) for reader in readers * 10)
