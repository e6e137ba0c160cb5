"""Each example through its shell script: a real SIGKILL and the same command again, against the unbroken run."""

import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM
from safetensors.numpy import load_file

from paddle_resume import open_checkpoint
from tests.kit.forks import kill_tree, on_ranks

pytestmark = pytest.mark.long

PROJECT = Path(__file__).parents[2]
EXAMPLES = PROJECT / "llm_examples"
STEPS, KILLED_AFTER = 40, 15
SCHEDULE = ["--max_steps", str(STEPS), "--save_steps", "5", "--global_batch_size", "8"]
# Ten steps an epoch, so that the kill comes in the second.
SMALL = [*SCHEDULE, "--hidden_size", "16", "--sequence_length", "16", "--max_samples", "80"]
TEMPLATE = "{% for message in messages %}Q {{ message['content'] }} {% endfor %}A"


def places(out, journal):
    return ["--output_dir", str(out), "--journal", str(out.with_name(f"{journal}-journal"))]


def in_shell(name, ranks, flags, out, journal, *, kill=False):
    variables = {"PYTHON": sys.executable, "PYTHONPATH": str(PROJECT), "RANKS": str(ranks), "DEVICE": "cpu"}
    command = [EXAMPLES / f"run_{name}.sh", *flags, *places(out, journal)]
    log, committed = out.with_name(f"{journal}.log"), out / f"checkpoint-{KILLED_AFTER}/manifest.json"
    with log.open("wb") as file:
        process = subprocess.Popen(command, env=os.environ | variables, cwd=out.parent, stdout=file, stderr=file)
    deadline = time.monotonic() + 400
    try:
        while process.poll() is None and time.monotonic() < deadline and not (kill and committed.exists()):
            time.sleep(0.005)
    finally:
        kill_tree(process)
    assert process.wait() == (-9 if kill else 0), log.read_text(errors="replace")[-5000:]
    if ranks > 1 and "PORT_RANGE" not in os.environ:
        port = re.search(r"PADDLE_MASTER=.*:(\d+)", out.with_name("log").joinpath("envlog.0").read_text())[1]
        assert int(port) < 32768, "from there on, Linux hands ports to outgoing connections"


def in_fork(name, flags):
    """The same script and config, without the seconds that each new process takes to import Paddle."""
    sys.path.insert(0, str(EXAMPLES))
    sys.argv[1:] = [str(EXAMPLES / f"config/{name}.json"), *map(str, flags), "--device", "cpu"]
    try:
        importlib.import_module(name).main()
    except SystemExit as error:
        return str(error)


def forked(name, ranks, flags, out):
    assert on_ranks(ranks, in_fork, name, [*flags, *places(out, out.name)]) == [None] * ranks


def journal(folder, name):
    paths = sorted(folder.glob(f"{name}-journal/*.jsonl"))
    return [json.loads(line) for path in paths for line in path.read_text().splitlines()]


def tensor_files(out):
    files = [path for path in out.glob(f"checkpoint-{STEPS}/*.safetensors") if not path.name.startswith("state")]
    assert len(files) >= 2, "weights and moments"
    return {path.name: path.read_bytes() for path in files}


def assert_same_end(folder, out, resumed):
    entries = journal(folder, resumed)
    first = entries[0]["step"]
    assert KILLED_AFTER < first <= STEPS
    assert entries == [entry for entry in journal(folder, "unbroken") if entry["step"] >= first]
    assert tensor_files(folder / out) == tensor_files(folder / "unbroken")


def assert_survives_a_kill(folder, name, ranks, flags):
    forked(name, ranks, flags, folder / "unbroken")
    in_shell(name, ranks, flags, folder / "out", "killed", kill=True)
    in_shell(name, ranks, flags, folder / "out", "resumed")
    assert_same_end(folder, "out", "resumed")
    losses = [entry["loss"] for entry in journal(folder, "unbroken") if "loss" in entry]
    assert np.mean(losses[-5:]) < np.mean(losses[:5]), "it learns"


def test_pretraining_with_a_config_as_windows_saves_it(tmp_path):
    config = tmp_path / "my config.json"
    config.write_bytes(json.dumps({"save_total_limit": 3}, indent=1).replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert_survives_a_kill(tmp_path, "pretrain", 2, [config, *SMALL])
    assert len(list(tmp_path.glob("out/checkpoint-*"))) == 3


def test_the_hand_written_loop(tmp_path):
    assert_survives_a_kill(tmp_path, "fleet_loop", 2, SMALL)
    forked("fleet_loop", 1, [*SMALL, "--max_steps", STEPS + 1], shutil.copytree(tmp_path / "out", tmp_path / "alone"))
    assert [entry["samples"] for entry in journal(tmp_path, "alone")] == [list(range(8))], "the fifth epoch begins"


def test_the_mixture_of_experts_on_its_own_degree_and_another(tmp_path):
    # With a large epsilon, Adam does not amplify rounding.
    flags = [*SMALL, "--num_experts", "4", "--adam_epsilon", "1e-3"]
    forked("moe", 2, flags, tmp_path / "unbroken")
    in_shell("moe", 2, flags, tmp_path / "out", "killed", kill=True)
    shutil.copytree(tmp_path / "out", tmp_path / "same")
    forked("moe", 2, flags, tmp_path / "same")
    assert_same_end(tmp_path, "same", "same")

    in_shell("moe", 4, flags, tmp_path / "out", "moved")
    assert journal(tmp_path, "moved")[0]["step"] > KILLED_AFTER
    moved, unbroken = (open_checkpoint(tmp_path / f"{out}/checkpoint-{STEPS}") for out in ("out", "unbroken"))
    assert moved.tensors == unbroken.tensors
    weights = [name for name, tensor in moved.tensors.items() if tensor.section == "model"]
    assert sum(".experts.3." in name for name in weights) == 2 * 4, "blocks, and tensors of an expert"
    for name in moved.tensors:
        np.testing.assert_allclose(moved.read(name), unbroken.read(name), rtol=0, atol=2e-6, err_msg=name)


def write_model(folder):
    words = ["<end>", "Q", "A", "plus", *map(str, range(20))]
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(words), initializer_range=0.2, **sizes)).save_pretrained(
        str(folder), safe_serialization=True
    )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))


@pytest.fixture
def finetuning(tmp_path):
    on_ranks(1, write_model, tmp_path / "model")
    sums = [{"src": f"{a} plus {b}", "tgt": f"{a + b} " * (1 + a % 2)} for a in range(9) for b in range(9)]
    (tmp_path / "my data.jsonl").write_bytes("\r\n\r\n".join(map(json.dumps, sums)).encode("utf-8-sig"))
    paths = ["--model_name_or_path", tmp_path / "model", "--data", tmp_path / "my data.jsonl"]
    return [*SCHEDULE, *paths, "--learning_rate", "0.01"]


def test_full_fine_tuning_with_sharding(tmp_path, finetuning):
    assert_survives_a_kill(tmp_path, "finetune", 2, finetuning)


def test_lora(tmp_path, finetuning):
    assert_survives_a_kill(tmp_path, "finetune", 1, [*finetuning, "--lora", "true"])
    saved = load_file(tmp_path / f"out/checkpoint-{STEPS}/model-00001-of-00001.safetensors")
    assert {name.rpartition(".")[2] for name, tensor in saved.items() if tensor.ndim > 1} == {"lora_A", "lora_B"}


@pytest.mark.parametrize(
    ("line", "way_out"),
    [('{"src": "1"}', "delete the line"), (json.dumps({"src": "1 " * 600, "tgt": "2"}), "--max_seq_length")],
    ids=["no answer", "too long"],
)
def test_every_rank_names_a_bad_line(tmp_path, finetuning, line, way_out):
    (tmp_path / "my data.jsonl").write_text(f'{{"src": "1", "tgt": "2"}}\n\n{line}\n')
    for error in on_ranks(2, in_fork, "finetune", [*finetuning, "--output_dir", tmp_path / "out"]):
        assert "my data.jsonl, line 3: " in error
        assert way_out in error
