"""What the stock Trainer saves on real ranks resumes exactly on its layout, and within rounding on another."""

import shutil
from functools import partial

import paddle
import paddle.distributed as dist
import pytest
from paddlenlp.peft import LoRAConfig, LoRAModel
from safetensors.numpy import load_file

from paddle_resume import DamagedCheckpointError, declare_split, get_last_checkpoint, open_checkpoint
from paddle_resume.formats import STOCK
from tests.kit import command, data, llms, models, runs
from tests.kit.forks import attempt
from tests.kit.layouts import LAYOUTS, on_layout, whole
from tests.kit.parallel_models import Chain, Gated, Mixture
from tests.kit.stocks import (
    LAST,
    SAVED_AT,
    SHARDING_IO,
    UNIFIED,
    PretrainedHalf,
    assert_goes_on,
    generated_names,
    train,
    unified,
)

pytestmark = pytest.mark.long

ONE, FUSION = "one process", "stage 1, fusion and overlap"
LLAMA = {"model": partial(llms.llama, **llms.FUSED, tie_word_embeddings=True, num_hidden_layers=1)}
TIED = {"model": partial(llms.qwen2, tie_word_embeddings=True)}
NOISY = {
    "model": partial(llms.gpt, dropout=0.1, num_hidden_layers=1),
    "max_grad_norm": 0.5,
    "weight_decay": 0.1,
    "adam_epsilon": 1e-8,
}
LORA = {"model": models.lora}
SMOOTH = {"model": models.Smooth, "data": partial(data.Points, 24)}
BF16 = {"model": PretrainedHalf, "data": partial(data.Points, 24), "bf16": True, "fp16_opt_level": "O2"}
STREAM = SMOOTH | {"data": partial(data.Stream, 24)}


def experts(numbering):
    model = lambda: models.Experts(numbering, dist.get_rank(), dist.get_world_size())  # noqa: E731
    return SMOOTH | {"model": model, "use_expert_parallel": True}


def split_lora():
    """The script builds the same base each time."""
    paddle.seed(7)
    targets = [".*q_proj.*", ".*v_proj.*", ".*down_proj.*"]
    config = LoRAConfig(target_modules=targets, r=2, lora_dropout=0.0, dtype="float32", tensor_parallel_degree=2)
    model = LoRAModel(llms.llama(num_hidden_layers=1), config)
    model.mark_only_lora_as_trainable()
    return model


def declared_when_whole():
    """Under tensor parallel, nothing says how this model is split."""
    model = Gated(declared=False)
    if dist.get_world_size() == 1:
        declare_split(model.gate_up.weight, 1, (1, 1))
        declare_split(model.down.weight, 0)
    return model


# For each layout that saves: the case, its options, and the layouts that it moves to.
CASES = {
    "stage 1": {
        "default": (LLAMA, ["stage 3", "tensor"]),
        "dropout": (NOISY, []),
        "ShardingIO": (LLAMA | SHARDING_IO, ["split_param"]),
        "unified, async": (TIED | unified("async_save"), ["pipeline"]),
        "unified, not merged": (LLAMA | unified("ignore_merge_optimizer"), [ONE]),
        "bf16": (BF16, []),
        "bf16, ShardingIO": (BF16 | SHARDING_IO, []),
        "bf16, skip_save_model_weight": (BF16 | unified("skip_save_model_weight"), []),
        "LoRA": (LORA, []),
        "LoRA, unified": (LORA | UNIFIED, []),
        "padded by two ranks": (SMOOTH | {"data": partial(data.Points, 26), "dataloader_drop_last": True}, ["stage 3"]),
        "pretraining sampler": (SMOOTH | {"sampler": "pretraining"}, ["stage 3"]),
        "stream": (STREAM, ["stage 3"]),
    },
    "data": {
        "experts numbered per rank": (experts("local"), []),
        "experts along an axis": (experts("") | {"model": partial(Mixture, stacked=True)}, []),
        "experts numbered globally": (experts("global"), []),
    },
    "stage 2": {"default": (LLAMA, [ONE]), "bf16": (BF16, [])},
    FUSION: {"default": (LLAMA | {"weight_decay": 0.1}, [])},
    "stage 3": {"default": (LLAMA, [ONE])},
    "split_param": {"default": (LLAMA, [ONE])},
    "tensor": {
        "default": (LLAMA, [ONE]),
        "dropout": (NOISY, []),
        "unified": (LLAMA | UNIFIED, [ONE]),
        "LoRA": ({"model": split_lora}, []),
        "split by hand": (SMOOTH | {"model": declared_when_whole}, [ONE]),
    },
    "pipeline": {
        "default": (TIED, [ONE]),
        "unified": (TIED | UNIFIED, [ONE]),
        "plain": (SMOOTH | {"model": Chain}, []),
    },
}
SAVED = [(layout, case) for layout in CASES for case in CASES[layout]]
MOVES = [(layout, case, target) for layout, case in SAVED for target in CASES[layout][case][1]]


def saved_in(folder, layout, case):
    return folder / f"{layout}, {case}" / f"checkpoint-{SAVED_AT}"


def resume(folder, key, layout, **more):
    """No flag says what format the checkpoint has."""
    options = {name: value for name, value in CASES[key[0]][key[1]][0].items() if "unified" not in name}
    options.pop("save_sharded_model", None)
    return train(folder / "unused", layout, saved_in(folder, *key[:2]), **options | more)


def first_visit(folder, name, layout):
    found = {}
    for case, (options, _) in CASES[name].items():
        with generated_names():
            found[name, case] = train(saved_in(folder, name, case).parent, layout, **options)
        dist.barrier()
        # Only a merged adapter may rely on a new process to generate the same names.
        with generated_names(shifted=(name, case) != ("tensor", "LoRA")):
            found[name, case, name] = resume(folder, (name, case), layout)
    if name == "tensor":
        with generated_names(shifted=True):
            found["other names"] = attempt(lambda: resume(folder, (name, "LoRA"), layout))
    if name == "stage 1":
        train(folder / "quantized", layout, **LLAMA | UNIFIED, ckpt_quant_stage="O1", max_steps=1)
        dist.barrier()
        found["quantized"] = attempt(lambda: train(folder / "unused", layout, folder / "quantized", **LLAMA))
        train(folder / "ours", layout, saved_in(folder, name, "dropout"), saves=[3], **NOISY, max_steps=LAST)
        found["twice"] = train(folder / "ours", layout, "auto", **NOISY)
    return found | moves_to(folder, name, layout, list(CASES)[: list(CASES).index(name)])


def moves_to(folder, name, layout, sources):
    return {move: resume(folder, move, layout) for move in MOVES if move[2] == name and move[0] in sources}


def last_visit(folder, layout):
    found = moves_to(folder, ONE, layout, CASES)
    found["experts"] = attempt(lambda: resume(folder, ("data", "experts numbered per rank"), layout))
    found["split"] = attempt(lambda: resume(folder, ("tensor", "split by hand"), layout, model=Gated))
    found["fusion"] = attempt(lambda: resume(folder, (FUSION, "default"), layout))
    return found


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    found = {"folder": folder}
    for name in CASES:
        found |= on_layout(LAYOUTS[name], partial(first_visit, folder, name))
    return found | on_layout(LAYOUTS[ONE], partial(last_visit, folder))


def assert_exact(resumed, unbroken, step):
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert_goes_on(ours, theirs, step)
        runs.assert_same_tensors(ours.states[LAST][1], theirs.states[LAST][1])


@pytest.mark.parametrize(("layout", "case"), SAVED)
def test_on_its_layout_the_run_ends_bit_for_bit_where_the_stock_run_does(found, layout, case):
    assert_exact(found[layout, case, layout], found[layout, case], SAVED_AT)


def test_the_stock_order_outlives_a_resume_from_a_checkpoint_of_ours(found):
    assert_exact(found["twice"], found["stage 1", "dropout"], 3)


@pytest.mark.parametrize(("layout", "case", "target"), MOVES)
def test_on_another_layout_it_has_the_same_samples_and_differs_by_rounding(found, layout, case, target):
    resumed, unbroken = found[layout, case, target], found[layout, case]
    runs.assert_same_tensors(whole(resumed, "start"), whole(unbroken, SAVED_AT))
    runs.assert_close_tensors(whole(resumed, LAST), whole(unbroken, LAST))
    ours, theirs = (
        {(step, index) for rank in run for step, batch in rank.batches for index in batch if step >= SAVED_AT}
        for run in (resumed, unbroken)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("quantized", ["llama.embed_tokens.weight/moment1_0", "--ckpt_quant_stage O0"]),
        ("other names", ["do not account for", "lo_ra_linear", "the script and the layout that saved it"]),
        ("fusion", ["which weights lie in the fused generated_tensor_", "once on the layout that saved it"]),
        ("split", ["gate_up.weight@tp0of2", "declare_split"]),
        ("experts", ["experts.0.weight@expert1", "only at the expert-parallel degree that saved them"]),
    ],
)
def test_what_cannot_be_proven_is_refused_by_name_on_every_rank(found, case, words):
    for error in found[case]:
        assert error.startswith("IncompatibleCheckpointError")
        assert [word for word in words if word not in error] == [], error


def copied(found, tmp_path, layout, case):
    return shutil.copytree(saved_in(found["folder"], layout, case), tmp_path / f"checkpoint-{SAVED_AT}")


@pytest.mark.parametrize(
    ("layout", "case"),
    [
        *(("stage 1", case) for case in ("bf16, ShardingIO", "unified, not merged", "LoRA, unified")),
        *((layout, "default") for layout in ("stage 3", "tensor", "pipeline")),
        ("data", "experts numbered per rank"),
    ],
)
def test_a_folder_without_all_of_any_file_that_a_resume_reads_is_half_written(found, tmp_path, layout, case):
    folder = copied(found, tmp_path, layout, case)
    assert get_last_checkpoint(tmp_path, verify=True) == str(folder)
    patterns = ("*.pd*", "*.safetensors*", "rng_state*", "trainer_state.json", "training_args.bin", "model_meta.json")
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        content = path.read_bytes()
        if path.suffix == ".safetensors" and not load_file(path):  # of a rank that had no state
            continue
        for length in (0, len(content) // 2, len(content.rstrip()) - 1):
            path.write_bytes(content[:length])
            assert isinstance(fault := STOCK.describe(folder).fault, DamagedCheckpointError)
            assert path.name in str(fault)
        if path.suffix in (".pdparams", ".pdopt", ".safetensors"):
            path.unlink()
            assert isinstance(STOCK.describe(folder).fault, DamagedCheckpointError)
        path.write_bytes(content)


def test_a_background_save_that_was_copied_without_its_hidden_files_is_whole(found, tmp_path):
    folder = copied(found, tmp_path, "stage 1", "unified, async")
    (folder / ".optimizer_weight.done.1").unlink()
    assert get_last_checkpoint(tmp_path, verify=True) == str(folder)


def test_verify_finds_one_ranks_file_in_the_place_of_anothers(found, tmp_path):
    folder = copied(found, tmp_path, "stage 1", "default")
    shutil.copy(folder / "optimizer.shard00.pdopt", folder / "optimizer.shard01.pdopt")
    printed = command.run("verify", folder)
    assert (printed.status, "both optimizer.shard00.pdopt and" in printed.out) == (1, True)
    assert [key for key in SAVED if command.run("verify", saved_in(found["folder"], *key)).status] == []


def test_an_export_never_replaces_a_stock_checkpoint(found, tmp_path):
    best = copied(found, tmp_path / "models", "stage 1", "default").rename(tmp_path / "models/best")
    assert command.ok("latest", best)["path"] == str(best)
    for target in (best, best.parent):
        printed = command.run("export", found["folder"] / "ours", target, "--overwrite")
        assert (printed.status, f"{best} is a checkpoint" in printed.err) == (2, True)


@pytest.mark.parametrize("key", [("stage 3", "default"), ("stage 1", "ShardingIO"), ("tensor", "unified")])
def test_whole_tensors_can_be_read_without_a_model(found, key):
    checkpoint, expected = open_checkpoint(saved_in(found["folder"], *key)), whole(found[key], SAVED_AT)
    runs.assert_same_tensors({name: checkpoint.read(name) for name in expected}, expected)
