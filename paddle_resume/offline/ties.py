"""The further names of tied weights, which a checkpoint of ours holds once."""

from paddle_resume.formats.checkpoint import Checkpoint
from paddle_resume.formats.stock.file_names import CONFIG
from paddle_resume.offline import contents
from paddle_resume.offline.summaries import json_object, lookup

_HEAD = "lm_head.weight"
_EMBEDDINGS = (".embed_tokens.weight", ".word_embeddings.weight")


def aliases(checkpoint: Checkpoint) -> dict[str, str]:
    """For each name that the checkpoint does not use, the one that it has for the same weight."""
    names = {key.name for key in contents.whole_tensors(checkpoint)}
    recorded = [piece for piece in checkpoint.pieces("state") if piece.name == "aliases"]
    found: dict[str, str] = {}
    for piece in recorded:
        pairs = (lookup(contents.decoded(checkpoint, piece), dict) or {}).items()
        found |= {str(alias): str(name) for alias, name in pairs}
    # A pipeline's stages know the head only as the embedding.
    if not recorded or checkpoint.manifest.layout.pipeline_parallel > 1:
        config = json_object(checkpoint.path / CONFIG)
        if config.get("tie_word_embeddings", True) and "ForCausalLM" in str(config.get("architectures")):
            for name in sorted(name for name in names if name.endswith(_EMBEDDINGS)):
                found.setdefault(_HEAD, name)
    return {alias: name for alias, name in found.items() if alias not in names and name in names}
