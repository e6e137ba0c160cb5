"""A model's conversion rules tell how its weights are fused, and nothing is guessed where they leave doubt."""

import pytest

from paddle_resume.state.conversion import find_blocks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (["m.$LAYER_ID.q.weight^T -> m.$LAYER_ID.q.weight"], {"q.weight": (1,)}),
        (["m.f.weight -> m.gate.weight, m.up.weight, fused_ffn"], {"f.weight": (1, 1)}),
        (["m.f.bias -> q.bias, k.bias, v.bias , fused_qkv, num_heads = 4, axis=0"], {"f.bias": (1,)}),
        (["m.f.weight -> q.weight, k.weight, v.weight, fused_qkv_old, num_heads=4"], {}),
        (["m.f.weight -> a.weight, b.weight, axis=1"], {}),
        (["m.a.weight, m.b.weight -> m.both.weight, axis=0"], {}),
        (["a.f.weight -> a.weight", "b.f.weight -> gate.weight, up.weight, fused_ffn"], {}),
    ],
)
def test_blocks(rules, expected):
    assert find_blocks(rules) == expected
