"""The detector's rules: the job's own data, fp32, no excuses, and what is computed rather than how."""

from functools import partial

import pytest
import torch
import transformers
from torch.nn import functional

import packing
from packing.core.collate import pad
from packing.detector.report import MeasuredMask, as_html
from packing.models.random_models import tiny_model
from tests.harness.memory import peak_bytes
from tests.harness.mutations import other_kinds
from tests.packing.detector.support import block, changed, check, codes, llama, naive
from tests.packing.detector.test_trainer import check_trainer, plain
from tests.support import make_features


def join(features):
    return {name: torch.tensor([[value for each in features for value in each[name]]]) for name in features[0]}


def test_half_a_gradient_on_long_rows_in_bf16():
    def forward(model, batch):
        share = 0.5 if batch["input_ids"].numel() >= 250 else 1.0
        halve = lambda _, __, x: share * x + (1 - share) * x.detach()  # noqa: E731
        with model.get_input_embeddings().register_forward_hook(halve):
            return model(**batch)

    model = llama(num_hidden_layers=1, tie_word_embeddings=False).bfloat16()
    assert codes(check(model, forward=forward, max_length=256)) == ["gradients_differ"]


def test_two_wrong_tokens_in_a_bf16_mixture():
    def forward(model, batch):
        hit = ((batch["position_ids"] < 3) & (batch["position_ids"] > 0) & (batch["seq_idx"] > 0))[..., None]
        with model.lm_head.register_forward_hook(lambda _, __, x: torch.where(hit, x + 0.3 * x.flip(-1).detach(), x)):
            return model(**batch)

    assert check(tiny_model("mixtral", num_hidden_layers=2).bfloat16(), forward=forward).verdict == "differs"


def test_a_kernel_that_is_wrong_only_in_the_jobs_own_precision():
    model = llama().bfloat16()

    def forward(model, batch):
        is_packed = batch["seq_idx"].any()
        scale = lambda _, __, x: x * 1.5 if x.dtype == torch.bfloat16 and is_packed else x  # noqa: E731
        with model.model.layers[0].mlp.register_forward_hook(scale):
            return model(**batch)

    report = check(model, forward=forward)
    assert (codes(report), report.checks["logits"], report.checks["precision"]) == (["precision"], "pass", "fail")


def test_fp32_needs_no_copy_of_the_weights():
    model = llama(num_hidden_layers=12, hidden_size=256, intermediate_size=1024).bfloat16()
    weights = sum(weight.nbytes for weight in model.parameters())
    with peak_bytes(model.device) as peak:
        report = check(model, features=make_features([4, 5]), max_length=9)
    assert report.verdict == "exact" and report.measurements["gradient_error"] < 1e-4
    assert peak() < weights and all(weight.dtype == torch.bfloat16 for weight in model.parameters())


def with_z_loss(over):
    def forward(model, batch):
        output = model(**batch)
        squares = output.logits.logsumexp(-1).square()
        output["loss"] += 0.01 * (squares if over == "slots" else squares[batch["attention_mask"] == 1]).mean()
        return output

    return forward


def divided_by(denominator, smoothing=0.0):
    def forward(model, batch):
        logits, labels = model(**batch).logits, batch["labels"]
        total = functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="sum", label_smoothing=smoothing)
        return {"logits": logits, "loss": total / denominator(batch)}

    return forward


def ignoring_the_labels(model, batch):
    return model(**batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)})


LOSSES = {
    "z-loss over real tokens": (with_z_loss("tokens"), []),
    "z-loss over padding": (with_z_loss("slots"), ["loss_weighting"]),
    "a sum": (divided_by(lambda _: 1), []),
    "a smoothed sum over a constant": (divided_by(lambda _: 512, 0.1), []),
    "over the slots": (divided_by(lambda batch: batch["labels"].numel()), ["loss_weighting"]),
    "over the tokens": (divided_by(lambda batch: batch["attention_mask"].sum(), 0.1), ["loss_weighting"]),
    "the prompts too": (ignoring_the_labels, ["prompt_mask_lost"]),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_is_a_mean_or_a_sum_over_what_it_trains(loss):
    forward, wanted = LOSSES[loss]
    report = check(llama(), pad, forward)
    assert codes(report) == wanted, str(report)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize("features", [None, make_features([9, 14, 6])], ids=["made up", "real"])
@pytest.mark.parametrize("token", [0, 127])
def test_probes_hold_the_lowest_and_the_highest_id(token, features):
    collate = changed(pad, attention_mask=lambda batch, _: batch["attention_mask"] * (batch["input_ids"] != token))
    assert check(llama(), collate, features=features).verdict == "differs"


def test_the_id_of_padding_counts_unless_the_data_never_has_it():
    collate = changed(pad, attention_mask=lambda batch, _: (batch["input_ids"] != 0).long())
    assert check(llama(pad_token_id=0), collate).verdict == "differs"
    report = check(llama(pad_token_id=0), collate, features=make_features([9, 14, 6]))
    assert report.verdict == "exact" and "goes wrong on your rows with the id of padding inside" in str(report.notes)


@pytest.mark.sample(every=2)
@pytest.mark.parametrize(
    ("kind", "fault"),
    [(kind, None) for kind in other_kinds.KINDS] + [(kind, fault) for fault, kind in other_kinds.FAULTS.items()],
)
def test_trees_classifiers_and_plain_modules(kind, fault):
    set_up = kind(fault, "fp32")
    report = check(set_up.model, set_up.collate, set_up.forward)
    assert report.verdict in (("leaks", "differs") if fault else ("exact",)), str(report)


def test_a_wrapper_is_looked_into_and_an_encoder_decoder_is_refused():
    wrapper = torch.nn.ModuleDict({"inner": llama()})
    assert check(wrapper, naive, lambda model, batch: model["inner"](**batch)).verdict == "leaks"
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=32, d_model=8, d_ff=8, num_layers=1))
    with pytest.raises(packing.PackingError, match="encoder-decoder"):
        check(t5)


@pytest.mark.parametrize("through", ["check", "trainer"])
def test_probes_have_the_columns_and_the_prompts_of_the_real_rows(tmp_path, through):
    texts = [each["input_ids"] for each in make_features(range(8, 24))]
    rows = [{"input_ids": ids, "labels": [-100] * 4 + ids[4:], "position_ids": [*range(len(ids))]} for ids in texts]
    model = llama(use_cache=False)
    report = (
        check(model, join, features=rows)
        if through == "check"
        else check_trainer(plain(tmp_path, rows, collator=join, model=model))
    )
    assert report.verdict == "exact" and report.reach["batches"] > report.reach["real_batches"], str(report)


@pytest.mark.parametrize("numbered", [False, True])
def test_a_collator_that_takes_only_rows_of_one_width(tmp_path, numbered):
    """With label smoothing, so that each example must also go through it by itself."""
    marks = {"position_ids": [*range(14), *range(16), 0, 0], "attention_mask": [1] * 14 + [1 + numbered] * 16 + [0, 0]}
    texts = torch.tensor([each["input_ids"] for each in make_features([32] * 4)]).index_fill(1, torch.tensor(13), 2)
    labels = texts.masked_fill(torch.tensor(marks["position_ids"]) == 0, -100)
    rows = [
        {"input_ids": ids.tolist(), "labels": own.tolist(), **marks} for ids, own in zip(texts, labels, strict=True)
    ]

    def collate(rows):
        batch = {name: torch.tensor([row[name] for row in rows]).view(-1, 32) for name in rows[0]}
        owners = batch["attention_mask"]
        return batch | {"attention_mask": (owners[:, :, None] == owners[:, None]).tril()[:, None]}

    report = check_trainer(
        plain(tmp_path, rows, collator=collate, per_device_train_batch_size=1, label_smoothing_factor=0.1)
    )
    assert report.verdict == ("exact" if numbered else "leaks"), str(report)


def test_a_loss_mask_is_the_truth(tmp_path):
    rows = [{"input_ids": each["input_ids"], "loss_mask": [0] * 4 + [1] * 8} for each in make_features([12] * 4)]
    ignoring = lambda rows: packing.collate([{"input_ids": row["input_ids"]} for row in rows])  # noqa: E731
    build = partial(plain, tmp_path, rows, remove_unused_columns=False)
    assert codes(check_trainer(build(collator=ignoring))) == ["prompt_mask_lost"]
    assert check_trainer(build()).verdict == "exact"


def test_the_measured_mask_shows_just_the_cells_that_are_open():
    def third_reads_first(batch, features):
        mask, ends = batch["attention_mask"].clone(), torch.tensor([len(each["labels"]) for each in features]).cumsum(0)
        if len(ends) > 2:
            mask[..., ends[1] + 2 : ends[2], : ends[0]] = 0
        return mask

    report = check(llama(), changed(block, attention_mask=third_reads_first), features=make_features([5, 6, 7, 4]))
    mask = MeasuredMask(**report.measurements["mask"])
    leaks = [(each.readers, each.read) for each in mask.blocks(as_measured=True) if each.is_leak]
    assert leaks == [(range(13, 18), range(5))] and not any(each.is_leak for each in mask.blocks(as_measured=False))
    page = as_html({"": report})
    assert page.count("<svg") == 2 and page.count('<polygon class="leak"') == 1


def test_exact_claims_only_what_was_compared():
    def without_gradients(model, batch):
        with torch.no_grad():
            return model(**batch).logits

    model = packing.isolate(tiny_model("llama", num_hidden_layers=1))
    assert packing.check(model, max_length=64).meaning.startswith("Logits, loss and gradients match")
    meaning = packing.check(model, forward=without_gradients, max_length=64).meaning
    assert meaning.startswith("Logits match") and meaning.endswith("Not compared: loss and gradients.")
