"""This module exports a model in Hugging Face's layout, by the conversion rules that its checkpoint records."""

from collections.abc import Iterable, Mapping
from math import prod
from pathlib import Path

from msgspec.structs import replace

from paddle_resume.core.names import natural_key
from paddle_resume.core.pieces import FLOATS, Piece
from paddle_resume.core.reads import SavedTensors
from paddle_resume.errors import UnsupportedError
from paddle_resume.formats.base import Meter
from paddle_resume.formats.checkpoint import CONFIG, Checkpoint
from paddle_resume.formats.export import rule_record, rules, tensors, weights
from paddle_resume.formats.export.recipes import Recipe
from paddle_resume.formats.export.side_files import SideFiles
from paddle_resume.formats.export.tensors import FLOAT_CODES, Tensor, TensorWriter
from paddle_resume.formats.stock.files import TRAINER_STATE, TRAINING_ARGS

MAX_GROWTH = 8  # Rules may repeat an embedding, but must not fill the disk.


def write(checkpoint: Checkpoint, folder: Path, meter: Meter, *, dtype: str | None, shard_size: int) -> list[str]:
    """Fill `folder`, and return notes for the user. `dtype` is a name like "float32", or None for the rules' types."""
    sides = SideFiles(checkpoint)
    if sides.weights_stem() != "model":
        raise UnsupportedError(
            f"{checkpoint.path} holds a LoRA adapter, which PaddleFormers keeps in Paddle's layout. "
            "Export it with --format weights, and open that with LoRAModel.from_pretrained."
        )
    wholes = checkpoint.whole_tensors()
    recipes = _convert(checkpoint, [piece for piece in wholes.values() if piece.section == "model"])
    if dtype:
        saved = SavedTensors(wholes.values())
        recipes = {name: _with_type(recipe, FLOAT_CODES[dtype], saved) for name, recipe in recipes.items()}
    chosen = [Tensor(name, recipes[name].dtype, recipes[name]) for name in sorted(recipes, key=natural_key)]

    notes = sides.copy(folder, dtype=dtype, without=(TRAINER_STATE, TRAINING_ARGS))
    with meter("Exporting", tensors.size_of(chosen)) as advance:
        # Some releases of transformers refuse a file that is marked as numpy's.
        TensorWriter(checkpoint, folder, advance, "pt").write_weights("model", chosen, shard_size)
    if not sides.has(CONFIG):
        notes.append("The model has no config.json. Add one before you open the export.")
    return notes + weights.find_shortfalls(checkpoint, folder)


def _convert(checkpoint: Checkpoint, pieces: list[Piece]) -> dict[str, Recipe]:
    """Return the recipe for each of Hugging Face's tensors, by name."""
    record = rule_record.read(checkpoint)
    tensors.refuse_parts((piece.key for piece in pieces), checkpoint.path)
    saved = {each.name: Recipe.of(each, as_matrix=_is_among(each.name, record.folded)) for each in pieces}
    # The rules know a tied weight by each of its names.
    saved |= {alias: saved[name] for alias, name in checkpoint.read_aliases().items() if name in saved}
    try:
        recipes = rules.apply(record.rules, saved)
    except ValueError as error:
        raise rule_record.unusable(checkpoint, str(error)) from error
    if not 0 < _count_elements(recipes) <= MAX_GROWTH * _count_elements(saved):
        raise rule_record.unusable(checkpoint, f"they leave nothing, or over {MAX_GROWTH} times the model")
    return recipes


def _is_among(name: str, endings: Iterable[str]) -> bool:
    return any(f".{name}".endswith(f".{ending}") for ending in endings)


def _count_elements(recipes: Mapping[str, Recipe]) -> int:
    return sum(prod(recipe.shape) for recipe in recipes.values())


def _with_type(recipe: Recipe, dtype: str, saved: SavedTensors) -> Recipe:
    """Put one cast in place of the rules' casts. It starts from the master weights, if it changes the saved type."""
    if recipe.dtype not in FLOATS:
        return recipe
    parts = (
        part._replace(source=saved.source(replace(part.source, dtype=dtype)) or part.source, casts=(dtype,))
        for part in recipe.parts
    )
    return Recipe(dtype, recipe.shape, tuple(parts))
