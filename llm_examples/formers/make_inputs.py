"""Fill the folder that the first argument names with data, and two tiny models in Hugging Face's layout."""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<unk>", "<s>", "</s>", "<pad>"]
VOCAB, HIDDEN, INNER, HEADS, KV_HEADS, LAYERS = 272, 32, 64, 4, 2, 2
COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HIDDEN // HEADS,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "hidden_act": "silu",
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 3,
    "fuse_rms_norm": False,  # The fused kernel is for GPUs. This is not a YAML key.
}
MODELS: dict[str, dict[str, object]] = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "ernie4_5": {"architectures": ["Ernie4_5ForCausalLM"], "use_bias": False},
}


def shapes() -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (VOCAB, HIDDEN),
        "lm_head.weight": (VOCAB, HIDDEN),
    }
    found["model.norm.weight"] = (HIDDEN,)
    for index in range(LAYERS):
        layer = f"model.layers.{index}"
        for name, heads in {"q": HEADS, "k": KV_HEADS, "v": KV_HEADS, "o": HEADS}.items():
            found[f"{layer}.self_attn.{name}_proj.weight"] = (heads * HIDDEN // HEADS, HIDDEN)
        found[f"{layer}.input_layernorm.weight"] = found[f"{layer}.post_attention_layernorm.weight"] = (HIDDEN,)
        found[f"{layer}.mlp.gate_proj.weight"] = found[f"{layer}.mlp.up_proj.weight"] = (INNER, HIDDEN)
        found[f"{layer}.mlp.down_proj.weight"] = (HIDDEN, INNER)
    return found


def write_tokenizer(folder: Path) -> None:
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    config = dict(zip(["unk_token", "bos_token", "eos_token", "pad_token"], SPECIAL, strict=True))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def write_model(folder: Path, config: dict[str, object], shapes: dict[str, tuple[int, ...]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    draw = np.random.default_rng(0)
    weights = {name: draw.normal("norm" in name, 0.08, shape).astype("float32") for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(COMMON | config, indent=1))
    write_tokenizer(folder)


def write_data(folder: Path, count: int = 40) -> None:
    draw = random.Random(0)

    def text(least: int, most: int) -> str:
        return "".join(draw.choices("abcdefgh", k=draw.randint(least, most)))

    def turn(role: str, content: str) -> dict[str, str]:
        return {"role": role, "content": content}

    kinds: dict[str, Callable[[int], object]] = {
        "sft": lambda index: {"messages": [turn("user", f"{index:03} {text(2, 6)}"), turn("assistant", text(3, 9))]},
        "pt": lambda index: {"messages": [turn("assistant", f"{index:03} {text(20, 50)}")]},
        "dpo": lambda index: {
            "messages": [turn("user", f"{index:03} {text(2, 4)}")],
            "chosen_response": [turn("assistant", text(3, 6))],
            "rejected_response": [turn("assistant", text(3, 6))],
        },
    }
    for name, make in kinds.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(make(index)) + "\n" for index in range(count)))


def write_all(root: Path) -> None:
    for kind, config in MODELS.items():
        write_model(root / kind, config | {"model_type": kind}, shapes())
    write_data(root)


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
