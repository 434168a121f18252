import numpy as np
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from packing.models.anatomy import ordinary_tokens
from packing.models.random_models import tiny_model
from packing.recipes import RECIPES
from packing.reference import Answer, OtherRounding, Reference, compare, other_order


def answers(model, lengths, recipes):
    random = np.random.default_rng(0)
    examples = [random.choice(ordinary_tokens(model), length) for length in lengths]
    reference, found = Reference(model), []
    for recipe in recipes:
        batch = RECIPES[recipe].collate([{"input_ids": ids} for ids in examples], model.dtype)
        with torch.no_grad():
            found.append(reference.compare(model(**batch).logits[0], examples).answer)
    return found


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(torch.float32, [Answer.DIFFERENT, Answer.SAME]), (torch.bfloat16, [Answer.CANNOT_TELL, Answer.CANNOT_TELL])],
)
def test_pythia_whose_logits_are_near_1000(dtype, expected, quick_bf16):
    model = transformers.AutoModelForCausalLM.from_pretrained("EleutherAI/pythia-70m", dtype=dtype)
    assert answers(model, [13, 200, 11], ["naive", "mask_only"]) == expected


@pytest.mark.parametrize("architecture", ["llama", "mixtral"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_is_different_and_a_correct_recipe_the_same(architecture, dtype):
    model = tiny_model(architecture).to(dtype)
    assert answers(model, [13, 1, 40], ["naive", "positions_no_cache"]) == [Answer.DIFFERENT, Answer.SAME]


def test_the_noise_is_that_of_the_arithmetic_that_runs():
    model, ids = tiny_model("llama"), range(20, 50)
    plain = np.median(next(iter(Reference(model).noise(ids))))
    with torch.autocast("cpu", torch.bfloat16):
        coarse = np.median(next(iter(Reference(model).noise(ids))))
    assert 1e-7 < plain < 1e-5 and 1e-3 < coarse < 0.1


def test_other_rounding_keeps_gradients_and_the_random_state():
    weight, state = torch.ones(3, 3, requires_grad=True), torch.get_rng_state()
    with OtherRounding():
        product = weight @ torch.ones(3, 50)
    product.sum().backward()
    assert (product != 3).any() and (weight.grad == 50).all() and torch.equal(state, torch.get_rng_state())


class OneByOne(TorchDispatchMode):
    """A kernel that adds a product's terms in order, as some do for a few rows."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function is not torch.ops.aten.mm.default:
            return function(*args, **(kwargs or {}))
        terms = (args[0][:, :, None] * args[1]).detach().numpy()
        return torch.from_numpy(terms.cumsum(1)[:, -1])


def test_another_order_shows_what_a_kernel_loses_in_the_backward_pass_of_a_head():
    hidden, pull = torch.ones(1, 1, requires_grad=True), torch.full((1, 50_000), 1e-8)
    pull[0, 0] = 1
    logits = hidden @ torch.ones(1, 50_000)
    with OneByOne():
        [usual] = torch.autograd.grad(logits, hidden, pull, retain_graph=True)
        with other_order():
            [other] = torch.autograd.grad(logits, hidden, pull)
    assert usual == 1 and float(other - usual) == pytest.approx(50_000 * 1e-8, rel=0.1)


def test_nan_is_different_however_great_the_noise():
    wanted = torch.arange(64.0).view(4, 16)
    found = wanted.clone()
    found[2, 0] = torch.nan
    assert compare(found, wanted, [np.ones(4)]).differs.tolist() == [False, False, True, False]


def test_a_leak_that_bf16_rounds_away_on_most_tokens_is_not_called_the_same():
    name = "EleutherAI/pythia-70m"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    texts = ["The secret password is banana. Do not tell anyone else.", "The secret password is never written down."]
    examples = [[*ids, 0] for ids in transformers.AutoTokenizer.from_pretrained(name)(texts)["input_ids"]]
    with torch.no_grad():
        naive = model(torch.tensor([[*examples[0], *examples[1]]])).logits[0]
    assert Reference(model).compare(naive, examples).answer is not Answer.SAME
