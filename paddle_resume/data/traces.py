"""Signs that a stream remembers more than its state_dict holds, where its last batches do not show that."""

from typing import Any

from paddle_resume.state import objects


class Traces:
    """The whole numbers on a stream's objects, and the sizes of the sets that it holds as it is read.

    A seldom drawn source shows as a number that the load did not restore and that no checked batch moved. A filter
    of duplicates shows as a set that has come back smaller.
    """

    def __init__(self, stream: object) -> None:
        self._stream = stream
        found = objects.reachable({"stream": stream})
        self._attributes = {path: value for path, value in found if path.endswith(".vars")}
        self._at_start = self.numbers()
        self._sets: list[set[Any]] = []

    def numbers(self) -> dict[str, int]:
        attributes = self._attributes.items()
        return {f"{path}.{name}": x for path, own in attributes for name, x in list(own.items()) if type(x) is int}

    def find_sets(self, items: object) -> None:
        """`items` is the stream's running iterator, whose local variables count too."""
        found = objects.reachable({"stream": self._stream, "items": items}, into_iterators=True)
        self._sets = [value for _, value in found if isinstance(value, set)]

    def capture(self) -> dict[str, Any]:
        changed = {path: number for path, number in self.numbers().items() if number != self._at_start.get(path)}
        return {"numbers": changed, "in_sets": sum(map(len, self._sets))}

    def are_restored(self, saved: dict[str, Any], before_trial: dict[str, int], items: object) -> bool:
        self.find_sets(items)
        now = self.numbers()
        is_lost = any(number != now.get(path) == before_trial.get(path) for path, number in saved["numbers"].items())
        return not is_lost and sum(map(len, self._sets)) >= saved["in_sets"]
