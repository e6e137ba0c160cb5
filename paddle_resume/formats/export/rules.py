"""This module applies conversion rules to whole tensors, without Paddle.

The rules are statements in the language of Paddle's flex checkpoints, AOA: `sources -> targets, options`. Whole tensors
make it simple, since the macros for fused weights then have no tensor-parallel degree to undo. Whatever this module
does not know of the language is an error.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

from paddle_resume.formats.export.recipes import Recipe, join
from paddle_resume.formats.export.tensors import FLOAT_CODES

_PLACEHOLDERS = ("$EXPERT_ID", "$LAYER_ID")
_FUSIONS = ("fused_ffn", "fused_qkv", "fused_qkv_old")
_NAME = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^,])+""")  # a comma in quotes ends no word
_RUN_ON = re.compile(r"\b(axis *= *\d+)(?=[A-Za-z_])")  # Paddle needs no line break after a number


class Rule(NamedTuple):
    """A rule makes its targets from its sources."""

    sources: list[str]  # a name that ends in ^T stands for the transposed tensor
    targets: list[str]
    fusion: str | None
    options: dict[str, str]


def apply(text: str, saved: Mapping[str, Recipe]) -> dict[str, Recipe]:
    """Return the tensors that the rules make or leave alone, and do not use up. Raise ValueError for a bad rule."""
    current, untouched = dict(saved), dict(saved)
    made: dict[str, Recipe] = {}
    dropped: set[str] = set()
    for line in filter(str.strip, _RUN_ON.sub(r"\1\n", text).splitlines()):
        try:
            for rule in map(parse, _expand(line, saved)):
                if rule.targets == ["_"]:
                    # Paddle drops only a saved tensor, and does not mind if there is none.
                    dropped.update(name for name in rule.sources if name in saved)
                    continue
                results = dict(zip(rule.targets, _run(rule, current), strict=True))
                for name in (name.removesuffix("^T") for name in rule.sources):
                    made.pop(name, None)
                    if current[name] is untouched.get(name):
                        del untouched[name]
                current.update(results)
                made.update(results)
        except ValueError as error:
            raise ValueError(f'in "{line.strip()[:200]}", {error}') from error
    return {name: tensor for name, tensor in (made | untouched).items() if name not in dropped}


def _expand(line: str, names: Collection[str]) -> Iterator[str]:
    """Yield the line for each layer and expert that has a tensor by the line's first name with a placeholder."""
    if "$" not in line:
        yield line
        return
    first = next(word for word in re.split(r"[\s,^]|->", line) if "$" in word)
    placeholders, pattern = [each for each in _PLACEHOLDERS if each in first], re.escape(first)
    for each in placeholders:
        pattern = re.sub(re.escape(re.escape(each)) + r"\b", rf"(?P<{each[1:]}>[0-9]+)", pattern, count=1)
    if "$" in pattern:
        raise ValueError(f"{first} has an unknown or repeated placeholder")
    matches = list(filter(None, map(re.compile(pattern).fullmatch, names)))
    for numbers in product(*(sorted({int(match[each[1:]]) for match in matches}) for each in placeholders)):
        filled = line
        for each, number in zip(placeholders, numbers, strict=True):
            filled = filled.replace(each, str(number))
        yield filled


def parse(line: str) -> Rule:
    """Return the rule on a line that has no placeholders."""
    left, _, right = line.partition("->")
    sources, words = [name.strip() for name in left.split(",")], [word.strip() for word in _WORD.findall(right)]
    pairs = (word.partition("=") for word in words if "=" in word)
    options = {key.strip(): value.strip().strip("'\"") for key, _, value in pairs}
    targets = [word for word in words if "=" not in word] or [""]
    fusion = targets.pop() if len(targets) > 1 and targets[-1] in _FUSIONS else None
    for name in (*(name.removesuffix("^T") for name in sources), *targets):
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name[:200]!r} is no name of a tensor")
    # A model may register a macro of its own, whose tag would pass for one more target.
    if tags := [name for name in targets[1:] if "." not in name]:
        raise ValueError(f"the macro {tags[0]} is not known")
    return Rule(sources, targets, fusion, options)


def _run(rule: Rule, tensors: Mapping[str, Recipe]) -> list[Recipe]:
    """Return one tensor for each of the rule's targets."""
    sources = [_look_up(name, tensors) for name in rule.sources]
    options, counts = rule.options, (len(sources), len(rule.targets))
    if rule.fusion and options.keys() <= {"axis", "num_heads", "num_key_value_groups"}:
        return _run_fusion(rule, sources)
    if not rule.fusion and options.keys() == {"axis"} and 1 in counts:
        return join(sources, int(options["axis"])).split(int(options["axis"]), len(rule.targets))
    if not rule.fusion and counts == (1, 1):
        if not options:
            return sources
        if options.keys() == {"permute"}:
            order = [int(axis) for axis in options["permute"].strip("[]").split(",") if axis.strip()]
            return [sources[0].permute(order) if order else _transpose(sources[0])]
        code = FLOAT_CODES.get(options.get("dtype", options.get("dst_dtype", "")))
        if code and options.keys() in ({"dtype"}, {"src_dtype", "dst_dtype"}):
            return [sources[0].cast(code)]
    raise ValueError("the options are not known, or do not fit the number of tensors")


def _look_up(name: str, tensors: Mapping[str, Recipe]) -> Recipe:
    if (tensor := tensors.get(name.removesuffix("^T"))) is None:
        raise ValueError(f"there is no tensor {name.removesuffix('^T')}")
    return _transpose(tensor) if name.endswith("^T") else tensor


def _transpose(tensor: Recipe) -> Recipe:
    return tensor.permute(range(len(tensor.shape))[::-1])


def _run_fusion(rule: Rule, sources: list[Recipe]) -> list[Recipe]:
    """Fuse or unfuse gate and up, or query, key and value."""
    axis, counts = int(rule.options.get("axis", 1)), (len(sources), len(rule.targets))
    # The fused tensor is `groups` rounds, and in each round every block has its share of equal slices.
    groups, shares = 1, [1, 1]
    if rule.fusion != "fused_ffn":
        heads, pairs = (int(rule.options.get(name, 0)) for name in ("num_heads", "num_key_value_groups"))
        if not 0 < pairs <= heads or heads % pairs:
            raise ValueError(f"{heads} heads do not form {pairs} groups")
        groups, shares = (pairs, [heads // pairs, 1, 1]) if rule.fusion == "fused_qkv" else (1, [heads, pairs, pairs])
    if counts == (1, 1) and rule.fusion != "fused_qkv":  # only tensor parallel would reorder it
        return sources
    if counts == (len(shares), 1):
        rounds = zip(*(source.split(axis, groups) for source in sources), strict=True)
        return [join([block for blocks in rounds for block in blocks], axis)]
    if counts != (1, len(shares)):
        raise ValueError(f"{rule.fusion} takes one tensor to {len(shares)}, or back")
    slices = [each.split(axis, sum(shares)) for each in sources[0].split(axis, groups)]
    starts = [sum(shares[:index]) for index in range(len(shares))]
    return [
        join([each for group in slices for each in group[start : start + share]], axis)
        for start, share in zip(starts, shares, strict=True)
    ]
