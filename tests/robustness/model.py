"""What one token's tensors, variables and publications should be, in plain NumPy."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class Value:
    """One buffer. Ids, variables and publications that share a buffer have the same `Value`."""

    length: int
    array: object = None
    error: type | None = None
    is_promised: bool = False
    is_shared: bool = False

    @property
    def nbytes(self):
        return 4 * self.length

    @property
    def is_pending(self):
        return self.array is None and self.error is None


@dataclass
class Model:
    sessions: dict = field(default_factory=dict)
    """For each, its values by id."""
    variables: dict = field(default_factory=dict)
    publications: dict = field(default_factory=dict)
    jobs: list = field(default_factory=list)

    def compute(self, session, function, inputs):
        output = Value(inputs[0].length)
        self.jobs.append((session, function, inputs, output))
        self.settle()
        return output

    def settle(self):
        """A job comes after those that it depends on, so one pass is enough."""
        for _, function, inputs, output in self.jobs:
            output.error = next((each.error for each in inputs if each.error), None)
            if not any(each.array is None for each in inputs):
                output.array = function(*(each.array for each in inputs))
        self.jobs = [job for job in self.jobs if job[-1].is_pending]

    def end(self, session):
        del self.sessions[session]
        self.jobs = [job for job in self.jobs if job[0] is not session]

    @property
    def bytes_held(self):
        values = {*self.variables.values()}
        values.update(*(each.values() for each in self.sessions.values()))
        values.update(*self.publications.values())
        values.update(*(inputs for _, _, inputs, _ in self.jobs))
        return sum(value.nbytes for value in values if value.array is not None)

    @property
    def bytes_to_come(self):
        """At most, once the jobs have run."""
        return sum(output.nbytes for *_, output in self.jobs)
