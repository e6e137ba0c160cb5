"""This module recognises the hosts' classes without importing a host. All hosts use the same class names."""

from typing import Any

PACKAGES = ("paddlenlp", "paddleformers")
FLEET = "paddlefleet"  # has no Trainer, but builds many of PaddleFormers' models


def _top_package(thing: object) -> str:
    return (getattr(thing, "__module__", None) or "").partition(".")[0]


def package_of(thing: object) -> str | None:
    """Return the host that defines a class or a function, if any does."""
    return package if (package := _top_package(thing)) in PACKAGES else None


def is_scripts(thing: object) -> bool:
    """Return True if neither Python, Paddle, a host nor this package defines a class or a function."""
    return _top_package(thing) not in (*PACKAGES, FLEET, "builtins", "paddle", "paddle_resume")


def ancestor(kind: type[Any], *names: str) -> type[Any] | None:
    """Return the most basic of a host's classes with one of these names that `kind` derives from."""
    return next((base for base in reversed(kind.__mro__) if base.__name__ in names and package_of(base)), None)


def is_a(value: object, *names: str) -> bool:
    """Return True if `value` is an instance of a host's class with one of these names."""
    return ancestor(type(value), *names) is not None


def describes_itself(model: object) -> bool:
    """Return True for a model of PaddleFormers or PaddleFleet, whose sharded_state_dict() covers all its tensors."""
    return any(_top_package(base) in ("paddleformers", FLEET) for base in type(model).__mro__)


def opens_as_hugging_face(model: object) -> bool:
    """Return True if the model's from_pretrained would silently take weights in Paddle's layout for Hugging Face's."""
    return package_of(ancestor(type(model), "PretrainedModel", "LoRAModel")) == "paddleformers"
