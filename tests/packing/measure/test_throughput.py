from packing.isolation import is_isolated
from packing.measure.arms import ARMS, MAIN_ARMS, batches_of, with_other_lengths
from packing.measure.throughput import fill_rows, race
from packing.models.tiny import tiny_model
from tests.support import distinct_tokens, make_family, make_features

FEATURES = make_features([30, 10, 8, 20, 24, 4])


def test_a_race_counts_real_tokens_judges_each_arm_and_leaves_the_model_alone():
    model = tiny_model("llama")
    *_, result = race(model, FEATURES, 48, arms=[*MAIN_ARMS, "isolate_torch_varlen"], rounds=2)
    arms = {timing.arm: timing for timing in result.timings}
    assert [name for name in MAIN_ARMS if not arms[name].correct] == ["naive"]
    assert all(len(arms[name].seconds) == 2 and arms[name].peak_bytes for name in MAIN_ARMS)
    assert (arms["padded_to_longest"].tokens, arms["padded_to_longest"].slots) == (96, 3 * 30 + 3 * 24)
    assert result.predicted_gain(arms["isolate"]) == 162 / 96
    assert "not on a CUDA device" in arms["isolate_torch_varlen"].skipped
    assert not is_isolated(model) and not model.training and all(p.grad is None for p in model.parameters())


def test_transformers_own_packed_path_is_marked_wrong_where_it_leaks():
    *_, result = race(tiny_model("mpt"), FEATURES, 48, arms=["dense_mask", "isolate"], rounds=1)
    assert [timing.correct for timing in result.timings] == [False, True]


def test_rows_are_timed_as_rows_unless_the_recipe_has_offsets():
    step = [FEATURES[:3], FEATURES[3:5]]
    [dense], [isolated] = (batches_of(ARMS[name], FEATURES, [step], 48) for name in ("dense_mask", "isolate"))
    assert dense["input_ids"].shape == (2, 48) and isolated["input_ids"].shape == (1, 92)
    assert [[len(f["input_ids"]) for f in row] for row in with_other_lengths(step, 2)] == [[28, 12, 8], [18, 26]]


def test_memory_is_for_the_same_work_and_autopack_counts_distinct_tokens():
    family = make_family()
    *_, result = race(tiny_model("llama"), family, 96, arms=["padded_to_capacity", "isolate", "autopack"], rounds=1)
    padded, isolated, shared = result.timings
    assert padded.peak_bytes > 4 * isolated.peak_bytes > 6 * shared.peak_bytes
    assert shared.correct and shared.computed == distinct_tokens(family)


def test_too_few_examples_repeat_to_fill_the_rows():
    assert fill_rows([10], 32, rows=2) == [0] * 6
