"""What is known of the streams of Hugging Face's `datasets`, which scripts wrap in a stream of their own."""

from typing import Any

from paddle_resume.state import objects

# The method with which such a stream begins each iteration, and applies the state that was loaded last.
_BEGIN = "_prepare_ex_iterable_for_iteration"
_BATCHING_STAGES = {"MappedExamplesIterable", "FilteredExamplesIterable"}


def _held(stream: object) -> list[Any]:
    return [value for _, value in objects.reachable({"stream": stream})]


def apply_state_once(stream: object) -> None:
    """Let a loaded state hold for one iteration. A script that loops over the rows would start each round at it."""

    def patch(rows: Any) -> None:
        def begin(*args: Any, **kwargs: Any) -> Any:
            delattr(rows, _BEGIN)
            begun = getattr(rows, _BEGIN)(*args, **kwargs)
            rows.load_state_dict(None)
            return begun

        setattr(rows, _BEGIN, begin)

    for value in _held(stream):
        if hasattr(type(value), _BEGIN):
            patch(value)


def may_lose_rows_unseen(stream: object) -> bool:
    """Return True if a stage loses rows in a source that may be drawn too seldom for a few batches to show it."""
    held = _held(stream)
    stages = {type(value).__name__ for value in held}
    is_mixed = any("MultiSources" in stage for stage in stages) or sum(hasattr(type(each), _BEGIN) for each in held) > 1
    return "BufferShuffledExamplesIterable" in stages or (is_mixed and not stages.isdisjoint(_BATCHING_STAGES))
