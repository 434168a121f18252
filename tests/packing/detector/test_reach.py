"""The probes vary as real rows do, real examples count, and the report says how far it looked."""

import pytest
import torch

import packing
from packing.detector.examination import Detector
from packing.detector.job import Job, call_model
from tests.packing.detector.support import block, changed, check, codes, llama, positions
from tests.support import make_features


def leaks_from(index):
    def mask(batch, _):
        places = torch.arange(batch["input_ids"].shape[1])
        return batch["attention_mask"].masked_fill((places[:, None] >= index) & (places[:, None] >= places), 0)

    return changed(block, attention_mask=mask)


def verdict_of(model, collate, max_length=None):
    """`check` without its search for a fix, which would run the long rows again."""
    return Detector(max_length).examine(Job.of(model, collate, call_model)).report().verdict


def positions_from_eos(batch, _):
    ids = batch["input_ids"][0]
    index = torch.arange(len(ids))
    return (index - (index * (ids == 2).roll(1)).cummax(0).values)[None]


def test_a_leak_far_along_the_row_is_found_or_said_to_be_out_of_reach():
    model = llama(num_hidden_layers=1)
    assert verdict_of(model, leaks_from(512)) == "leaks"
    report = packing.check(model, leaks_from(1500))
    assert (report.verdict, report.unreached) == ("exact", ["rows of more than 1,100 tokens"])
    assert report.reach["row_tokens"] == 1100 and "the longest row 1,100" in " ".join(str(report).split())
    assert verdict_of(model, leaks_from(1500), max_length=1600) == "leaks"


def test_boundaries_that_are_cached_by_the_shape_of_the_row():
    cache = {}
    stale = changed(positions, position_ids=lambda b, _: cache.setdefault(b["input_ids"].shape, b["position_ids"]))
    report = check(llama(), stale)
    assert report.verdict == "leaks" and "another order" in report.findings[0].evidence


@pytest.mark.slow
def test_a_collator_with_a_capacity_is_probed_as_far_as_it_goes():
    def collate(features):
        batch = packing.collate(features)
        assert batch["input_ids"].shape[1] <= 300, "too long"
        return batch

    report = packing.check(llama(), collate, features=make_features([50] * 16))
    assert report.reach["real_batches"] == 1
    assert (report.verdict, report.unreached) == ("exact", ["rows of more than 275 tokens"])


def test_rows_that_are_cut_short_of_the_length_asked_for_lose_tokens():
    def collate(features):
        return {
            name: value[:, :256] if torch.is_tensor(value) else value for name, value in positions(features).items()
        }

    assert codes(check(llama(), collate, max_length=300)) == ["tokens_lost"]


def test_boundaries_from_eos_break_conversations():
    collate = changed(positions, position_ids=positions_from_eos)
    assert codes(check(llama(), collate)) == ["boundary_missing", "inner_special_token"]

    documents = make_features([9, 14, 6])
    report = check(llama(), collate, features=documents)
    assert report.verdict == "exact"

    chats = [{"input_ids": [*each["input_ids"], 7, *each["input_ids"]]} for each in documents]
    report = check(llama(), collate, features=chats)
    assert (report.verdict, codes(report)[0]) == ("differs", "inner_special_token")
    assert "your examples" in report.findings[0].evidence


def test_a_fault_that_only_real_examples_show_decides_the_verdict():
    """It takes a token for padding that no short probe holds."""
    collate = changed(block, attention_mask=lambda b, _: b["attention_mask"].masked_fill(b["input_ids"] == 5, -1e30))
    assert check(llama(), collate).verdict == "exact"
    report = check(llama(), collate, features=[{"input_ids": [20, 5, 21, 22, 2]}, {"input_ids": [30, 31, 2]}])
    assert report.verdict == "differs" and report.measurements["impact"]["max_kl"] > 0.01


def test_features_may_be_a_dataset_of_packed_rows():
    datasets = pytest.importorskip("datasets")
    rows = packing.pack_dataset(datasets.Dataset.from_list(make_features([9, 14, 6, 11])), 24)
    report = check(llama(), features=rows)
    assert (report.verdict, report.measurements["impact"]["examples"]) == ("exact", 4)


def test_a_set_up_that_stops_working_halfway_is_inconclusive():
    seen = []

    def forward(model, batch):
        seen.append(batch["input_ids"].numel())
        if min(seen) < 20:
            raise TimeoutError("out of time")
        return model(**batch)

    report = check(llama(), forward=forward)
    assert report.verdict == "inconclusive" and "out of time" in report.findings[0].evidence
