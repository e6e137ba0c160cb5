"""This module recognises the hosts' classes without importing a host. All hosts use the same class names."""

from typing import Any

PACKAGES = ("paddlenlp", "paddleformers")


def package_of(thing: object) -> str | None:
    """Return the host that defines a class or a function, if any does."""
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package if package in PACKAGES else None


def is_scripts(thing: object) -> bool:
    """Return True if neither Python, Paddle, a host nor this package defines a class or a function."""
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package not in (*PACKAGES, "builtins", "paddle", "paddle_resume")


def ancestor(kind: type[Any], *names: str) -> type[Any] | None:
    """Return the most basic of a host's classes with one of these names that `kind` derives from."""
    return next((base for base in reversed(kind.__mro__) if base.__name__ in names and package_of(base)), None)


def is_a(value: object, *names: str) -> bool:
    """Return True if `value` is an instance of a host's class with one of these names."""
    return ancestor(type(value), *names) is not None


def opens_as_hugging_face(model: object) -> bool:
    """Return True if the model's from_pretrained would silently take weights in Paddle's layout for Hugging Face's."""
    return package_of(ancestor(type(model), "PretrainedModel", "LoRAModel")) == "paddleformers"
