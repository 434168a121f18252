import json

import datasets
import pytest

import packing
from packing.cli import main
from packing.models.random_models import tiny_model
from tests.conftest import INSTRUCT

PACK = f"pack data.jsonl --tokenizer {INSTRUCT}"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps({"question": "Count " + "one " * n, "answer": str(n)}) for n in range(1, 21)]
    (tmp_path / "data.jsonl").write_text("\n".join(lines))

    def command(line):
        code = main(line.split())
        return code, *capsys.readouterr()

    return command


def test_stats(run):
    code, out, err = run("stats data.jsonl --capacity 64 16 --batch-size 2 --json")
    result = json.loads(out)
    wide, narrow = result["capacities"]
    assert code == 0 and "question/answer" in err and result["examples"] == 20
    assert wide["rows"] == -(-result["tokens"] // 64) and wide["steps_padded"] == 10 and narrow["over_capacity"] > 0
    assert "x from padding removed" in run("stats data.jsonl")[1]


def test_pack_writes_every_example_once_and_overwrites_nothing(run, tokenizer, tmp_path):
    assert run(f"{PACK} -o out --capacity 64")[0] == 0
    rows, manifest = datasets.load_from_disk("out"), (tmp_path / "out/packing.json").read_text()
    batch = packing.collate(rows)
    found = [ids.tolist() for ids in batch["input_ids"][0].split(batch["cu_seq_lens_q"].diff().tolist())]
    wanted = [feature["input_ids"] for feature in packing.tokenize(packing.read_examples("data.jsonl"), tokenizer)]
    assert sorted(found) == sorted(wanted)
    assert json.loads(manifest).items() >= {"format": "packing-lab/dataset", "version": 1, "capacity": 64}.items()
    code, _, err = run(f"{PACK} -o out")
    assert code == 2 and "nothing is overwritten" in err and (tmp_path / "out/packing.json").read_text() == manifest


def test_a_failed_or_interrupted_pack_leaves_nothing(run, tmp_path, monkeypatch):
    code, _, err = run(f"{PACK} -o deep/out --capacity 8")
    assert code == 2 and "Raise the capacity" in err
    save = datasets.Dataset.save_to_disk

    def interrupted(*args):
        save(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(datasets.Dataset, "save_to_disk", interrupted)
    assert run(f"{PACK} -o deep/out")[0] == 130
    assert [path.name for path in tmp_path.iterdir()] == ["data.jsonl"]


@pytest.mark.system
def test_check_tells_exact_from_faulty_from_could_not_tell(run, tmp_path):
    tiny_model("mpt").save_pretrained("<b>model")
    (tmp_path / "mine.py").write_text("def broken(features):\n    raise KeyError('oops')")
    assert run("check <b>model --recipe isolate")[0] == 0
    code, out, _ = run("check <b>model --collator transformers:DataCollatorWithFlattening --json")
    assert code == 1 and json.loads(out)["verdict"] == "leaks" and "packing.isolate" in json.loads(out)["fix"]
    assert run("check <b>model --collator mine.py:broken")[0] == 2
    assert run("check ./nowhere")[0] == 2
    code, out, _ = run("check <b>model -o report.html")
    page = (tmp_path / "report.html").read_text()
    assert code == 0 and "Safe on this checkpoint: mask_only, positions_4d_mask, isolate." in out
    assert "&lt;b&gt;model" in page and "<b>" not in page and "http" not in page


def test_bench_on_random_weights_from_a_config(run):
    tiny_model("llama").config.to_json_file("config.json")
    code, out, _ = run("bench config.json --lengths uniform:4,20 --capacity 64 --rounds 1 --json")
    arms = {arm["arm"]: arm for arm in json.loads(out)["arms"]}
    assert code == 0 and arms["isolate"]["correct"] and not arms["naive"]["correct"] and arms["limit"]["seconds"]
    assert "padded_to_longest" in run("bench config.json --data data.jsonl --capacity 64 --rounds 1")[1]


def test_bench_predicts_the_tokens_that_a_job_computes(run, monkeypatch):
    models = []
    monkeypatch.setattr(
        "packing.measure.arms.autopack", lambda model, **options: models.append(packing.autopack(model))
    )
    tiny_model("llama").config.to_json_file("config.json")
    job = "--lengths uniform:4,8 --prefix 60 --batch-size 2 --accumulation 4 --steps 1 --rounds 1"
    code, out, _ = run(f"bench config.json {job} --json")
    arms = {arm["arm"]: arm for arm in json.loads(out)["arms"]}
    assert code == 0 and all(arm["correct"] for arm in arms.values())
    computed = [arms[name]["computed"] for name in ("autopack", "whole_step")]
    assert computed == [arms["isolate"]["tokens"] - 3 * 60 - 60, arms["isolate"]["tokens"] - 7 * 60]
    assert packing.explain(models[1]).totals.computed_tokens < packing.explain(models[0]).totals.computed_tokens / 2
    assert "steps of 1 x 4" in run("bench config.json --data data.jsonl --accumulation 4 --rounds 1")[1]


@pytest.mark.filterwarnings("ignore:Packing has saved nothing")
@pytest.mark.parametrize("batch_size", [1, 3])
def test_stats_predicts_the_tokens_that_trainer_computes(run, tokenizer, batch_size):
    from transformers import DataCollatorForSeq2Seq, Trainer, TrainingArguments

    job = json.loads(run(f"stats data.jsonl --batch-size {batch_size} --accumulation 4 --json")[1])["job"]
    features = packing.tokenize(packing.read_examples("data.jsonl"), tokenizer)
    sizes = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 4, "num_train_epochs": 1}

    def totals(capacity):
        model = tiny_model("llama", vocab_size=len(tokenizer))
        options = TrainingArguments("out", save_strategy="no", report_to=[], use_cpu=True, **sizes)
        trainer = Trainer(model, options, DataCollatorForSeq2Seq(tokenizer), list(features))
        packing.autopack(trainer if capacity else model, capacity=capacity)
        trainer.train()
        return packing.explain(model).totals

    in_steps, in_batches = totals(job["ample_capacity"]), totals(None)
    assert (in_steps.slots, in_steps.real_tokens) == (job["padded"], job["packed"])
    assert (in_batches.computed_tokens, in_steps.computed_tokens) == (job["shared_in_batches"], job["shared_with_room"])
    assert job["shared_with_room"] < job["shared_in_batches"]


def test_pack_chooses_no_tokenizer_but_needs_none_for_tokenised_data(run, tmp_path):
    code, _, err = run("pack data.jsonl -o out")
    assert code == 2 and "pass --tokenizer" in err and not (tmp_path / "out").exists()
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    assert run("pack ids.jsonl -o out")[0] == 0


def test_pack_fills_an_empty_folder_and_keeps_it(run, tmp_path):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    (tmp_path / "out/lost+found").mkdir(parents=True)
    (tmp_path / "out").chmod(0o700)
    before = (tmp_path / "out").stat()
    assert run("pack ids.jsonl -o out")[0] == 0 and len(datasets.load_from_disk("out")) == 1
    after = (tmp_path / "out").stat()
    assert (after.st_ino, after.st_mode) == (before.st_ino, before.st_mode) and not list(tmp_path.glob("out/.*"))


@pytest.mark.parametrize("suffix", ["txt", "json", "html"])
def test_a_report_replaces_only_an_earlier_report(run, tmp_path, suffix):
    tiny_model("llama", num_hidden_layers=1).save_pretrained("model")
    for target in ("data.jsonl", "model/config.json"):
        before = (tmp_path / target).read_bytes()
        for command in (f"check model --data data.jsonl -o {target}", f"check -o {target} -- python train.py"):
            code, _, err = run(command)
            assert code == 2 and "not overwritten" in err and (tmp_path / target).read_bytes() == before
    assert [run(f"check model --recipe naive --max-length 32 -o report.{suffix}")[0] for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("record", [{"text": "hi", "\x1b[2J": "x"}, {"\x1b[2J": "x"}, {"text": "hi", "\x9b2J id": 1}])
def test_a_columns_name_cannot_drive_the_terminal(run, tmp_path, record):
    (tmp_path / "a.jsonl").write_text(json.dumps(record))
    _, out, err = run("stats a.jsonl")
    assert "2J" in err and not {"\x1b", "\x9b"} & set(out + err)


@pytest.mark.parametrize(
    "words",
    [
        "pack ids.jsonl -o a::b",
        *(f"pack ids.jsonl -o out --{flag} {10**30}" for flag in ("capacity", "seed", "workers", "header-line")),
        "pack ids.jsonl -o out --seed -1",
        f"stats ids.jsonl --batch-size {10**19}",
        f"bench --rows {10**9}",
    ],
)
def test_absurd_values_get_a_message(run, tmp_path, capsys, words):
    (tmp_path / "ids.jsonl").write_text('{"input_ids": [5, 6, 7]}')
    try:
        code, _, err = run(words)
    except SystemExit as stop:
        code, err = stop.code, capsys.readouterr().err
    assert code == 2 and "error:" in err and "Traceback" not in err
