import warnings
from itertools import pairwise
from os.path import commonprefix

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packing
from packing import PackingError, plan_rows
from packing.planning.sharing import PrefixTree, plan_sharing


def distinct(examples):
    """By the definition: a token is told from others by the prefix that it ends."""
    return len({tuple(example[:end]) for example in examples for end in range(1, len(example) + 1)})


@st.composite
def related_examples(draw):
    """Each goes on from some part of an earlier one, so there are duplicates, forks and prefixes of others."""
    examples = [[]]
    for _ in range(draw(st.integers(1, 25))):
        earlier = draw(st.sampled_from(examples))
        stem = earlier[: len(earlier) - draw(st.integers(0, len(earlier)))]
        tail = draw(st.lists(st.sampled_from([0, 1, 2**31 - 1]), min_size=not stem, max_size=4))
        examples.append(stem + tail * draw(st.sampled_from([1, 1, 12])))
    return examples[1:]


@settings(max_examples=200)
@given(related_examples(), st.integers(0, 3))
def test_the_tree_knows_each_common_prefix_and_the_distinct_tokens(examples, seed):
    tree = PrefixTree.of(examples, seed)
    assert sorted(tree.order) == list(range(len(examples)))
    in_order = [examples[index] for index in tree.order]
    assert tree.shared[1:].tolist() == [len(commonprefix(pair)) for pair in pairwise(in_order)]
    assert tree.distinct_tokens == distinct(in_order)


@settings(max_examples=200)
@given(related_examples(), st.integers(0, 60), st.integers(0, 300), st.integers(0, 3))
def test_a_plan_keeps_both_limits_and_is_no_worse_than_a_plain_one(examples, spare, repeats, seed):
    lengths = [len(example) for example in examples]
    capacity = max(lengths) + spare
    plan, total = plan_sharing(PrefixTree.of(examples, seed), capacity, "optimal", seed, capacity + repeats)
    rows = [[examples[index] for index in row] for row in plan]
    assert sorted(index for row in plan for index in row) == list(range(len(examples)))
    assert all(0 < distinct(row) <= capacity and sum(map(len, row)) <= capacity + repeats for row in rows)
    assert total == sum(map(distinct, rows))
    assert plan.lower_bound <= len(plan) <= len(plan_rows(lengths, capacity))


def random_examples(number, prefixes, random):
    tails = [random.integers(50_000, size=random.integers(10, 80)).tolist() for _ in range(number)]
    return [prefixes[index % len(prefixes)] + tail for index, tail in enumerate(tails)]


def test_one_system_prompt_is_paid_once_a_row_and_rows_still_change_with_the_seed():
    examples = random_examples(2000, [list(range(200))], np.random.default_rng(0))
    plans = [plan_sharing(PrefixTree.of(examples, seed), 1024, seed=seed, max_row_tokens=2**16)[0] for seed in (0, 1)]
    assert len(plans[0]) <= 1.01 * sum(len(example) - 200 for example in examples) / (1024 - 200)
    one, other = ({frozenset(row.tolist()) for row in plan} for plan in plans)
    assert not one & other


def test_the_answers_to_one_prompt_stay_together():
    random = np.random.default_rng(0)
    prompts = [[1, 2, 3, *random.integers(50_000, size=150).tolist()] for _ in range(200)]
    plan, _ = plan_sharing(PrefixTree.of(random_examples(800, prompts, random)), 1024)
    assert sum(len({index % 200 for index in row}) for row in plan) == 200 and len(plan) <= plan.lower_bound + 1


def test_the_gain_is_nothing_when_nothing_is_shared():
    examples = random_examples(500, [[]], np.random.default_rng(0))
    plan, computed = plan_sharing(PrefixTree.of(examples), 256)
    lengths = [len(example) for example in examples]
    assert sum(lengths) < 1.05 * computed and len(plan) == len(plan_rows(lengths, 256))


def test_with_per_turn_a_conversation_costs_about_its_distinct_tokens(tokenizer):
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if loop.last %}{{ m.reasoning_content }}{% endif %}"
        "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )

    def turns(topic):
        for step in range(6):
            yield {"role": "user", "content": f"{topic}: what comes after step {step}? " * 3}
            yield {"role": "assistant", "content": f"Step {step + 1} does. " * 3, "reasoning_content": "Count on. "}

    conversations = [{"messages": list(turns(topic))} for topic in range(60)]
    ids = [
        each["input_ids"] for each in packing.tokenize(conversations, tokenizer, chat_template=template, per_turn=True)
    ]
    _, computed = plan_sharing(PrefixTree.of(ids), 2048)
    assert len(ids) == 360 and sum(map(len, ids)) > 2 * computed and computed < 1.05 * distinct(ids)


def test_the_public_agent_traces_take_five_rows(public_data, tokenizer):
    with warnings.catch_warnings(action="ignore"):
        features = packing.tokenize(packing.read_examples(public_data / "sft/openai_agent_retail.jsonl"), tokenizer)
    assert len(plan_sharing(PrefixTree.of(each["input_ids"] for each in features), 16_384)[0]) <= 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"share_prefixes": True, "strategy": "sequential"}, "cannot stay in order"),
        ({"share_prefixes": True, "max_row_tokens": 7}, "from the capacity, 8,"),
        ({"max_row_tokens": 64}, "set share_prefixes=True"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(PackingError, match=message):
        packing.pack_dataset(None, 8, **options)
