"""A job of PaddleFormers reads the stock job's batches, and a resume finds its place without tokenising them again."""

import json
import shutil

import pytest

from paddle_resume import DamagedCheckpointError
from tests.kit import hosted, runs

if not hosted.IS_FORMERS:
    pytest.skip("PaddleFormers alone has such jobs", allow_module_level=True)

from paddleformers.datasets.loader import create_dataset
from paddleformers.datasets.template.template import get_template_and_fix_tokenizer
from paddleformers.transformers import AutoTokenizer

from paddle_resume.formers import streams
from tests.kit.jobs import STAGES, final_model, train

WINDOW = 7
GREEDY = {"packing": True, "binpacking": False}
PACKERS = {
    "SFT": ("sft", {}),
    "SFT in bins": ("sft", {"packing": True}),
    "SFT in bins, with a full last window": ("sft", {"packing": True, "packing_interval": 8, "max_seq_len": 128}),
    "SFT in bins larger than a window": ("sft", {"packing": True, "packing_interval": 2, "max_seq_len": 256}),
    "SFT greedy": ("sft", GREEDY),
    "SFT in order": ("sft", GREEDY | {"greedy_intokens": False}),
    "SFT that drops long examples": ("sft", {"max_seq_len": 37}),
    "pretraining": ("pt", {}),
    "pretraining, cut": ("pt", {"packing": True}),
    "pretraining, cut within documents": ("pt", {"packing": True, "max_seq_len": 15}),
    "pretraining in bins": ("pt", {"packing": True, "truncate_packing": False}),
    "DPO that drops long examples": ("dpo", {"max_seq_len": 41}),
    "DPO greedy": ("dpo", GREEDY),
    "DPO in order": ("dpo", GREEDY | {"greedy_intokens": False}),
}
MIXES = ["random", "interleave_under", "interleave_over"]


def config_of(folder, stage, **changes):
    """The settings of a stream over two files, as the host's workflow passes them."""
    lines = (folder / f"{stage}.jsonl").read_text().splitlines(keepends=True)
    (folder / "a.jsonl").write_text("".join(lines[:15]))
    (folder / "b.jsonl").write_text("".join(lines[15:24]))
    config = {
        "tokenizer": AutoTokenizer.from_pretrained(str(folder / "ernie4_5")),
        "stage": stage,
        "is_pretraining": stage == "pt",
        "task_group": f"{folder / 'a.jsonl'},{folder / 'b.jsonl'}",
        "task_group_prob": "0.7,0.3",
        "sub_dataset_type": "messages,messages",
        "mix_strategy": "concat",
        "random_seed": 23,
        "random_shuffle": True,
        "num_samples_each_epoch": 25,
        "max_seq_len": 100,
        "binpacking": True,
        "packing_interval": WINDOW,
        "buffer_size": WINDOW,
        "template_backend": "custom",
        "template": "default",
        "tool_format": None,
        "default_system": None,
    }
    return config | {"template_instance": get_template_and_fix_tokenizer(config)} | changes


def seekable(config):
    return streams.make_seekable(streams.create_repeatably(create_dataset, **config))


@pytest.mark.parametrize(
    ("packer", "mix"), [*((packer, "concat") for packer in PACKERS), *(("SFT in bins", mix) for mix in MIXES)]
)
def test_a_stream_that_is_resumed_after_every_sample_gives_the_hosts_samples(folder, packer, mix):
    stage, changes = PACKERS[packer]
    config = config_of(folder, stage, mix_strategy=mix, **changes)
    unbroken, resumed = seekable(config), seekable(config)
    for expected, sample in zip(create_dataset(**config), unbroken, strict=True):
        assert sample == expected
        assert next(iter(resumed)) == expected  # each iteration begins with a new dataset, at the last one's place
        resumed.load_state_dict(json.loads(json.dumps(resumed.state_dict())))
        if unbroken.state_dict()["passes"] == 3:
            break


def test_a_state_that_makes_no_sense_is_damage(folder):
    with pytest.raises(DamagedCheckpointError, match="stream's state is not valid"):
        seekable(config_of(folder, "sft")).load_state_dict({"example": -1})


# The user's own file notes each example that any process tokenises.
COUNT = """
import random
from paddleformers.datasets import DPODataset, SFTDataset

def count(kind, name):
    tokenise = getattr(kind, name)

    def counted(*args):
        with open("tokenised", "a") as file:
            file.write(".")
        return tokenise(*args) if {condition} else None

    setattr(kind, name, counted)

count(SFTDataset.BaseSFTDataset, "_process_sft_sequence")
count(SFTDataset.BaseSFTDataset, "_tokenize_pretraining")
count(DPODataset.BaseDPODataSet, "_postprocess_sequence")
"""
# A step takes 64 samples on one rank, and so does a step on two ranks without accumulation.
LONG = ["per_device_train_batch_size=32", "max_steps=10", "save_steps=1", f"packing_interval={WINDOW}"]
ONE, TWO = (1, "gradient_accumulation_steps=2"), (2, "gradient_accumulation_steps=1")


def tokenised(folder, count, *overrides, condition="True", is_stock=False):
    """Run the job, and return how many examples it tokenised."""
    (folder / "count.py").write_text(COUNT.format(condition=condition))
    (folder / "tokenised").write_text("")
    warnings = train(folder, count, "custom_register_path=count.py", *overrides, is_stock=is_stock)
    assert not [each for each in warnings if "DATA ORDER CHANGED" in each or "NOT BE EXACT" in each]
    return len((folder / "tokenised").read_text())


def branch(folder, checkpoint, name):
    """Return the override for a run that resumes `checkpoint`. The DPO workflow looks only in its own folder."""
    shutil.copytree(folder / checkpoint, folder / name / checkpoint.partition("/")[2])
    return f"output_dir={name}"


JOBS = {
    "SFT": ONE,
    "SFT in bins, with workers": (*TWO, "packing=true", "dataloader_num_workers=2", "prefetch_factor=1"),
    "pretraining, cut, in processes": (*ONE, *STAGES["pretraining"], "packing=true", "dataset_num_proc=2"),
    "DPO from a random mix": (*TWO, *STAGES["DPO"], "mix_strategy=random", "num_samples_each_epoch=50"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_resume_and_its_resume_end_as_the_stock_job_and_tokenise_little(folder, job):
    settings = (*JOBS[job], *LONG)
    tokenised(folder, *settings, "output_dir=stock", "save_steps=100", is_stock=True)
    whole = tokenised(folder, *settings)
    for source, name in (("out/checkpoint-8", "again"), ("again/checkpoint-9", "third")):
        assert 0 < tokenised(folder, *settings, branch(folder, source, name)) < 0.7 * whole
        runs.assert_same_tensors(final_model(folder / name), final_model(folder / "stock"))


def test_a_packed_stream_is_sought_on_another_number_of_ranks(folder):
    settings = (*LONG, "packing=true")
    each = tokenised(folder, *TWO, *settings) / 2
    assert 0 < tokenised(folder, *ONE, *settings, branch(folder, "out/checkpoint-8", "one")) < 0.4 * each
    assert 0 < tokenised(folder, *TWO, *settings, branch(folder, "one/checkpoint-9", "two")) / 2 < 0.4 * each
    runs.assert_close_tensors(final_model(folder / "two"), final_model(folder / "out"))


# Streams of the user's own class get no state, as in older checkpoints.
OWN_CLASS = """
from paddleformers.datasets import loader

loader.IteratorSFTDataset = type("Own", (loader.IteratorSFTDataset,), {})
"""


def test_a_checkpoint_without_the_streams_state_is_replayed_and_the_next_one_is_sought(folder):
    (folder / "own.py").write_text(OWN_CLASS)
    train(folder, *ONE, *LONG, "custom_register_path=own.py")
    replayed = tokenised(folder, *ONE, *LONG, branch(folder, "out/checkpoint-8", "again"))
    assert replayed > 8 * 64
    assert tokenised(folder, *ONE, *LONG, branch(folder, "again/checkpoint-9", "third")) < 0.3 * replayed
    runs.assert_same_tensors(final_model(folder / "third"), final_model(folder / "out"))


def test_a_stream_that_draws_random_numbers_is_replayed(folder):
    # So rare a draw shows in no checked batch, and changes the later ones.
    condition = "random.random() > 0.01"
    whole = tokenised(folder, *ONE, *LONG, condition=condition)
    assert tokenised(folder, *ONE, *LONG, branch(folder, "out/checkpoint-2", "again"), condition=condition) >= whole
    runs.assert_same_tensors(final_model(folder / "again"), final_model(folder / "out"))


def test_other_data_is_named(folder):
    train(folder, 1)
    (folder / "sft.jsonl").write_text((folder / "sft.jsonl").read_text().replace('"00', '"99'))
    warnings = train(folder, 1, branch(folder, "out/checkpoint-4", "again"))
    assert any("DATA ORDER CHANGED" in warning for warning in warnings)


LAYOUTS = {
    "tensor parallel": (2, "tensor_model_parallel_size=2"),
    "pipeline parallel": (2, "pipeline_model_parallel_size=2", "packing=true"),
    "two groups of tensor parallel, with workers": (4, "tensor_model_parallel_size=2", "dataloader_num_workers=3"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_distributed_dataloader_gives_the_stock_job_and_resumes(folder, layout):
    settings = (*LAYOUTS[layout], "distributed_dataloader=true")
    train(folder, *settings, "output_dir=stock", is_stock=True)
    train(folder, *settings)
    tokenised(folder, *settings, branch(folder, "out/checkpoint-4", "again"))
    for name in ("out", "again"):
        runs.assert_same_tensors(final_model(folder / name), final_model(folder / "stock"))
