"""Checkpoints move under tensor, pipeline, sep and context parallel, for each way in which models are cut."""

from functools import partial

import pytest

from paddle_resume import Trainer
from tests.kit import data, llms, runs
from tests.kit.layouts import (
    LAYOUTS,
    Layout,
    assert_moved,
    assert_moves_after_one_resume,
    assert_travels,
    pipelined,
    refusal,
    sharded,
    trained,
    whole,
)
from tests.kit.parallel_models import Chain, Gated, PerToken

pytestmark = pytest.mark.long

ONE, TENSOR_2, PIPE = (LAYOUTS[name] for name in ("one process", "tensor", "pipeline"))
TENSOR_4 = Layout(4, {"tensor_parallel_degree": 4})
PIPE_3 = Layout(3, PIPE.flags | {"pipeline_parallel_degree": 3, "gradient_accumulation_steps": 6})
POINTS = {"data": partial(data.Points, 60)}
TENSOR_MODELS = {
    "Llama, not fused": (llms.llama, ONE),
    "Llama, grouped queries, 2 to 4": (
        partial(llms.llama, **llms.FUSED, num_attention_heads=8, num_key_value_heads=4, hidden_size=32),
        TENSOR_4,
    ),
    "Llama, a vocabulary that stays whole": (partial(llms.llama, vocab_size=33), ONE),
    "Llama, sequence parallel": (partial(llms.llama, splits_sequences=True), ONE),
    "Qwen2": (partial(llms.qwen2, tie_word_embeddings=True), ONE),
    "Qwen2, fused": (partial(llms.qwen2, **llms.FUSED), ONE),
    "GPT": (llms.gpt, ONE),
    "GPT, fused": (partial(llms.gpt, fuse_attention_qkv=True), TENSOR_4),
}


@pytest.mark.parametrize("name", TENSOR_MODELS)
def test_tensor_parallel_changes_its_degree(tmp_path, name):
    model, other = TENSOR_MODELS[name]
    assert_travels(tmp_path, TENSOR_2, other, model=model)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Return a folder from save_pretrained, and its weights."""
    folder, model = tmp_path_factory.mktemp("base"), llms.llama(**llms.FUSED)
    model.save_pretrained(str(folder), safe_serialization=True)
    return folder, runs.weights_of(model)


def test_lora_changes_its_tensor_parallel_degree(tmp_path, base):
    unbroken = assert_travels(tmp_path, TENSOR_2, ONE, LAYOUTS["stage 3"], model=partial(llms.lora, base[0]))
    assert len(whole(unbroken, 2)) == 5 * 12, "two matrices on three layers of two blocks"
    assert not [warning for warning in unbroken[0].warnings if "base model" in warning]


class OnlyTrainable(Trainer):
    def create_optimizer(self, lr_scheduler=None):
        self.optimizer_grouped_parameters = [each for each in self.model.parameters() if not each.stop_gradient]
        return super().create_optimizer(lr_scheduler)


def test_lora_in_a_pipeline_that_makes_the_sharding_buffers(tmp_path, base):
    layout = LAYOUTS["pipeline x split_param, overlap"]
    assert_travels(tmp_path, layout, model=partial(llms.lora, base[0]), trainer=OnlyTrainable)


@pytest.mark.parametrize("name", ["tensor x pipeline", "stage 3"])
def test_whole_weights_from_another_tool_load_into_a_split_model(tmp_path, base, name):
    (tmp_path / "checkpoint-2").symlink_to(base[0])
    options = {"model": partial(llms.llama, **llms.FUSED), "ignore_load_lr_and_optim": True}
    started = whole(trained(LAYOUTS[name], tmp_path / "out", tmp_path, **options), "start")
    runs.assert_same_tensors({key: tensor for key, tensor in started.items() if "/" not in key}, base[1])


def test_dropout_keeps_replicas_equal_after_a_move_into_tensor_parallel(tmp_path):
    model = partial(llms.gpt, dropout=0.3)
    unbroken = trained(LAYOUTS["data"], tmp_path / "unbroken", model=model)
    moved = trained(LAYOUTS["tensor x stage 1"], tmp_path / "moved", tmp_path / "unbroken", model=model)
    # Putting tensors together fails if their replicas differ.
    assert whole(moved, 4).keys() == whole(unbroken, 4).keys()


def test_a_split_that_nothing_describes_is_refused_until_the_script_declares_it(tmp_path):
    undeclared = partial(Gated, declared=False)
    unbroken = assert_travels(tmp_path, TENSOR_2, model=undeclared, **POINTS)
    for layout in (ONE, TENSOR_4):
        error = refusal(layout, tmp_path / "out", tmp_path / "unbroken", model=Gated, **POINTS)
        assert error.startswith("IncompatibleCheckpointError")
        assert "gate_up.weight@tp1of2" in error
        assert "declare_split" in error
    assert_moves_after_one_resume(tmp_path, unbroken, TENSOR_2, TENSOR_4, model=Gated, **POINTS)


def test_a_corrected_declaration_changes_no_weight(tmp_path):
    unbroken = trained(TENSOR_2, tmp_path / "unbroken", model=partial(Gated, blocks=1), **POINTS)
    assert_moves_after_one_resume(tmp_path, unbroken, TENSOR_2, ONE, model=Gated, **POINTS)


def test_a_declared_split_moves(tmp_path):
    assert_travels(tmp_path, TENSOR_4, ONE, LAYOUTS["tensor x split_param"], model=Gated, **POINTS)


@pytest.mark.parametrize(
    ("model", "layouts"),
    [
        (partial(llms.llama, num_hidden_layers=5), (PIPE, PIPE_3)),
        (partial(llms.llama, num_hidden_layers=6, virtual=2, tie_word_embeddings=True), (PIPE_3, ONE)),
        (partial(llms.llama, num_hidden_layers=6, virtual=2, tie_word_embeddings=True), (ONE, PIPE_3)),
        (partial(llms.qwen2, tie_word_embeddings=True), (PIPE, ONE)),
    ],
    ids=["uneven", "from virtual stages", "to virtual stages", "Qwen2, tied"],
)
def test_a_pipeline_changes_its_stages(tmp_path, model, layouts):
    assert_travels(tmp_path, *layouts, model=model)


@pytest.mark.parametrize("flags", [sharded(1, "disable_stage1_reduce_avg"), pipelined("enable_overlap_p2p_comm")])
def test_other_ways_to_communicate_change_nothing_in_a_checkpoint(tmp_path, flags):
    assert_travels(tmp_path, Layout(2, flags), ONE, model=partial(llms.llama, tie_word_embeddings=True))


def test_fleets_own_pipeline_changes_its_cuts(tmp_path):
    unbroken = assert_travels(tmp_path, PIPE_3, model=partial(Chain, virtual=2), **POINTS)
    model = partial(Chain, cuts=[0, 2])
    assert_moved(trained(PIPE, tmp_path / "moved", tmp_path / "unbroken", model=model, **POINTS), unbroken)


def tied_llama(apart):
    model = llms.llama(tie_word_embeddings=True)
    if apart and llms.groups() and llms.groups().get_stage_id():
        weight = model.shared_layers["llama_shared_weight"].embedding_weight
        weight.set_value(weight.flip(0))
    return model


@pytest.mark.parametrize("apart", [True, False])
def test_tied_weights_that_the_stages_did_not_share_are_named(tmp_path, apart):
    model = partial(tied_llama, apart)
    trained(PIPE, tmp_path / "pipe", model=model)
    (moved,) = trained(ONE, tmp_path / "one", tmp_path / "pipe", model=model)
    assert any("tied llama.embed_tokens.weight" in warning for warning in moved.warnings) == apart


@pytest.mark.parametrize("axis", ["sep", "context"])
def test_sequences_that_are_cut_between_ranks(tmp_path, axis):
    layout = Layout(2, {f"{axis}_parallel_degree": 2})
    options = {"model": PerToken, "data": partial(data.Sequences, 60)}
    assert_travels(tmp_path, layout, ONE, **options)
    unbroken = trained(LAYOUTS["stage 1"], tmp_path / "sharded", **options)
    wider = Layout(4, layout.flags | {"sharding": "stage1"})
    assert_moved(trained(wider, tmp_path / "back", tmp_path / "sharded", **options), unbroken)


class Peaks(Trainer):
    """Its best evaluation is the one at step 2."""

    def evaluate(self, *args, **kwargs):
        return {"eval_loss": abs(self.state.global_step - 2)}


@pytest.mark.parametrize("name", ["stage 3", "split_param, overlap", "tensor x pipeline"])
def test_the_best_model_is_loaded_at_the_end(tmp_path, name):
    options = {"load_best_model_at_end": True, "evaluation_strategy": "steps", "eval_steps": 2, "trainer": Peaks}
    run = trained(LAYOUTS[name], tmp_path, model=llms.llama, **options)
    best, last, end = (
        {key: tensor for key, tensor in whole(run, stage).items() if "/" not in key} for stage in (2, 4, "end")
    )
    runs.assert_same_tensors(end, best)
    assert all(last[key].tobytes() != tensor.tobytes() for key, tensor in best.items())
