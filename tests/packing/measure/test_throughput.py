from packing.isolation.state import is_isolated
from packing.measure.arms import ARMS, MAIN_ARMS, batches_of
from packing.measure.throughput import fill_rows, made_up_features, race
from packing.models.random_models import tiny_model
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
    assert "not on a CUDA or ROCm device" in arms["isolate_torch_varlen"].skipped
    assert not is_isolated(model) and not model.training and all(p.grad is None for p in model.parameters())


def test_transformers_own_packed_path_is_marked_wrong_where_it_leaks():
    *_, result = race(tiny_model("mpt"), FEATURES, 48, arms=["dense_mask", "isolate"], rounds=1)
    assert [timing.correct for timing in result.timings] == [False, True]


def test_rows_are_timed_as_rows_unless_the_recipe_has_offsets():
    step = [FEATURES[:3], FEATURES[3:5]]
    [dense], [isolated] = (batches_of(ARMS[name], [step], 48) for name in ("dense_mask", "isolate"))
    assert dense["input_ids"].shape == (2, 48) and isolated["input_ids"].shape == (1, 92)


def test_every_arm_gets_the_same_examples_with_new_lengths_in_each_round():
    model, shapes = tiny_model("llama", num_hidden_layers=1), []
    features = make_features([64, 100, 48, 80])
    arms = ["padded_to_longest", "dense_mask", "isolate", "autopack"]
    model.register_forward_pre_hook(lambda _, __, inputs: shapes.append(inputs["input_ids"].shape), with_kwargs=True)
    *_, result = race(model, features, 170, arms=arms, rounds=2)
    assert all(timing.round_tokens == [288, 284] for timing in result.timings)
    timed = [(2, 99), (2, 79), (1, 162), (1, 126), (2, 98), (2, 78), (1, 160), (1, 124)]
    assert sorted(shapes[-16:]) == sorted(timed * 2)


def test_memory_is_that_of_the_most_costly_batch_and_arms_can_be_given_the_same():
    model = tiny_model("llama", num_hidden_layers=1)
    features = made_up_features(model, "short", 200, rows=12, prefix=40, group=4)
    arms = ["isolate", "autopack", "autopack_same_memory", "padded_same_memory"]
    *_, result = race(model, features, 200, arms=arms, rounds=1)
    isolated, shared, filled, padded = (timing.peak_bytes for timing in result.timings)
    assert shared < 0.75 * isolated < filled < 1.05 * isolated and padded < 1.2 * isolated

    many_slots = make_family()[:1] * 5  # 19 distinct tokens
    *_, result = race(model, many_slots + make_features([45, 40], seed=1), 95, arms=arms[:2], rounds=1)
    assert result.timings[1].peak_bytes > 0.8 * result.timings[0].peak_bytes


def test_memory_is_for_the_same_work_and_autopack_counts_distinct_tokens():
    family = make_family()
    *_, result = race(tiny_model("llama"), family, 96, arms=["padded_to_capacity", "isolate", "autopack"], rounds=1)
    padded, isolated, shared = result.timings
    assert padded.peak_bytes > 4 * isolated.peak_bytes > 6 * shared.peak_bytes
    assert shared.correct and shared.computed == distinct_tokens(family)


def test_the_kernel_is_named_although_the_last_batch_has_nothing_to_pack():
    *_, result = race(tiny_model("llama", num_hidden_layers=1), FEATURES[:4], 48, arms=["autopack"], rounds=1)
    assert result.timings[0].kernel == "sdpa by segment"


def test_too_few_examples_repeat_to_fill_the_rows():
    assert fill_rows([10], 32, rows=2) == [0] * 6
