from packing import collate
from packing.measure.attention import attention
from packing.measure.divergence import Faults, MaskEdit
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from tests.support import error, make_features, run_alone

FEATURES = make_features([5, 6, 4])


def test_no_edit_is_correct_packing_and_one_cell_reaches_only_what_follows_it_in_its_example():
    model = tiny_model("gpt2")
    alone = run_alone(model, FEATURES)[0]
    assert error(MaskEdit().row(FEATURES).logits(model), alone) < 1e-5
    assert MaskEdit().row(FEATURES).labels.tolist() == collate(FEATURES)["labels"][0].tolist()
    moved = (MaskEdit(flips=frozenset({(8, 1)})).row(FEATURES).logits(model) - alone).abs().amax(1)
    assert (moved > 1e-4).nonzero().flatten().tolist() == [8, 9, 10]


def test_a_moved_boundary_moves_the_mask_the_positions_and_the_label():
    edit = MaskEdit(shifts=(0, -1))
    assert edit.row(FEATURES).positions[9:13].tolist() == [4, 0, 1, 2]
    assert edit.row(FEATURES).faults(MaskEdit().row(FEATURES)) == Faults(opened=4, closed=5, labels=2)


def test_a_head_whose_output_is_cut_off_has_no_effect_whatever_it_attends_to():
    model = tiny_model("llama")
    attention_layer = model.model.layers[0].self_attn
    attention_layer.o_proj.weight.data[:, : attention_layer.head_dim] = 0
    found = attention(model, FEATURES, RECIPES["naive"], 8, None, None)
    assert found.shares[0, 0] > 0.2 and found.effects[0, 0] == 0 < found.effects[found.layer, found.head]
    assert found.ranking(1) == [(found.layer, found.head)] and found.sources[found.layer, found.head] < 5
    assert not attention(model, FEATURES, RECIPES["positions_4d_mask"], 8, None, None).ranking(1)
