import peft
import pytest
from playwright.sync_api import expect

from packing.models.checkpoints import load_model
from packing.models.tiny import tiny_model
from tests.browser.support import (
    chosen_source,
    current,
    downloaded,
    everywhere,
    lead,
    open_view,
    press,
    reloaded,
    upload,
)

pytestmark = pytest.mark.xdist_group("browser")


@pytest.mark.slow
def test_a_result_is_marked_if_the_settings_change_during_its_run_and_unmarked_when_they_return(visit):
    app = visit("?view=train")
    app.click("#run-train")
    app.check("[name=neighbours][value=shuffled]")
    note = app.locator("[data-panel=train].stale .outdated")
    expect(note).to_contain_text("This result is for other settings: Neighbours in a row was “Related neighbours”")
    app.check("[name=neighbours][value=related]")
    expect(lead(app, "train")).to_contain_text("The naive run ends")
    expect(note).to_have_count(0)


@pytest.mark.slow
def test_speed_can_be_cancelled_and_run_again(visit):
    app = visit("?view=speed&effort=quick")
    status = app.locator("[data-panel=speed] .status")
    app.click("#run-speed")
    expect(status).to_contain_text("pass")
    app.click("#cancel-speed")
    expect(status).to_contain_text("Cancelled")
    app.click("#run-speed")
    expect(lead(app, "speed")).to_contain_text("The fastest correct way is")
    assert "naive" not in lead(app, "speed").inner_text()
    expect(app.locator("[data-figure=speed] tr:has(.leaks) th")).to_contain_text("Packed, naive")
    app.fill("#set-capacity", "64")
    expect(status).to_contain_text("Capacity was 32")


@pytest.mark.slow
def test_pack_does_not_pass_old_data_for_an_upload_that_it_is_reading(visit):
    app, held = visit(), []
    app.page.route("**/upload", lambda route: held.append(route))
    app.set_input_files("#set-file", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a b c\n" * 20_000})
    expect(app.locator("[data-panel=pack].stale .status")).to_contain_text("Uploading a.txt")
    while not held:
        app.evaluate("new Promise(requestAnimationFrame)")
    held[0].continue_()
    expect(lead(app, "pack")).to_contain_text("20,000 padded rows")


@everywhere
def test_a_file_is_the_one_source_and_its_columns_go_with_it(visit):
    app = visit()
    upload(app, "a.csv", 'english,german\n"the house,das Haus\n')
    upload(app, "a.csv", "english,german\nthe house,das Haus\n" + "long " * 40 + ",lang\n")
    expect(app.locator("#drafts option")).to_have_count(2)
    expect(chosen_source(app)).to_have_text("Your file: a.csv (240 bytes)")
    app.select_option("#column-question", "english")
    app.select_option("#column-answer", "german")
    expect(app.locator(".preview mark").first).to_contain_text("das Haus")
    app.fill("#set-capacity", "32")
    expect(current(app, "pack").locator(".note").first).to_contain_text("dropped 1 example")
    press(app, "Split instead")
    expect(current(app, "pack").locator(".note").first).to_contain_text("split 1 example")
    app.select_option("#source", "questions")
    expect(lead(app, "pack")).to_contain_text("5 padded rows")


@pytest.mark.slow
def test_the_detector_checks_the_source_that_is_chosen(visit, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    lora = peft.get_peft_model(load_model(tmp_path / "base"), peft.LoraConfig(task_type="CAUSAL_LM"))
    lora.save_pretrained(tmp_path / "lora")
    app = visit("?view=detector&recipes=positions_no_cache")
    app.check("[name=checked][value=uploaded]")
    broken = {"name": "adapter_config.json", "mimeType": "text/plain", "buffer": b"{"}
    app.set_input_files("#set-uploads", tmp_path / "lora/adapter_model.safetensors")
    expect(app.locator("#upload-list li")).to_have_count(1)
    app.set_input_files("#set-uploads", broken)
    expect(app.locator("#upload-list li", has_text="adapter_")).to_have_count(2)
    app.click("#run-detector")
    expect(app.locator("[data-panel=detector] .problem")).to_contain_text("damaged")
    app.set_input_files("#set-uploads", tmp_path / "lora/adapter_config.json")
    press(app, "Run with the present ones")
    expect(lead(app, "detector")).to_contain_text("your uploaded checkpoint: ✓ exact")
    expect(app.locator("#upload-list li", has_text="adapter_")).to_have_count(2)
    app.locator("[data-filter]").fill("falcon mamba")
    app.locator("[data-figure=architectures] tbody tr:visible button").click()
    expect(app.locator("[data-panel=detector].stale .outdated")).to_contain_text("was “Uploaded files”")
    app.fill("#set-checkpoint", "tiny:mamba")
    app.press("#set-checkpoint", "Enter")
    expect(lead(app, "detector")).to_contain_text("tiny:mamba: ✕ leaks")


@pytest.mark.slow
def test_one_checkpoint_after_another_drives_the_other_views_of_its_visitor(visit, tokenizer, tmp_path):
    app = visit("?view=detector&recipes=positions_no_cache")
    for architecture in ("mpt", "llama"):
        tiny_model(architecture, vocab_size=len(tokenizer)).save_pretrained(tmp_path / architecture)
        tokenizer.save_pretrained(tmp_path / architecture)
    app.fill("#set-checkpoint", str(tmp_path / "mpt"))
    app.click("#run-detector")
    assert "leaks" in downloaded(app, "report.html")
    press(app, "Use this checkpoint")
    expect(current(app, "leak").locator(".origin")).to_contain_text("/mpt")
    open_view(app, "Detector")
    app.set_input_files("#set-uploads", sorted((tmp_path / "llama").iterdir()))
    press(app, "Run with the present ones")
    expect(lead(app, "detector")).to_contain_text("your uploaded checkpoint")
    press(app, "Use this checkpoint")
    expect(current(app, "leak").locator(".origin")).to_contain_text("your uploaded checkpoint")
    expect(app.locator(".problem, .toast-body, #notices *")).to_have_count(0)
    expect(reloaded(app).locator("#set-model option:checked")).to_have_text("Your uploaded checkpoint")
    expect(visit().locator("#set-model")).to_have_value("")
