import peft
import pytest
from playwright.sync_api import expect

from packing.models.checkpoints import load_model
from packing.models.random_models import tiny_model
from tests.browser.support import (
    chosen_source,
    current,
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
    app = visit("?view=speed&raced=rows")
    status = app.locator("[data-panel=speed] .status")
    app.click("#run-speed")
    expect(status).to_contain_text("pass")
    app.click("#cancel-speed")
    expect(status).to_contain_text("Cancelled")
    app.click("#run-speed")
    expect(lead(app, "speed")).to_contain_text("Timed, ")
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
    expect(chosen_source(app)).to_have_text("Your file: a.csv (2)")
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
def test_the_detector_checks_what_is_chosen(visit, tmp_path):
    tiny_model("llama").save_pretrained(tmp_path / "base")
    lora = peft.get_peft_model(load_model(tmp_path / "base"), peft.LoraConfig(task_type="CAUSAL_LM"))
    lora.save_pretrained(tmp_path / "lora")
    app = visit("?view=detector&recipes=positions_no_cache")
    broken = {"name": "adapter_config.json", "mimeType": "text/plain", "buffer": b"{"}
    app.set_input_files("#set-model_files", tmp_path / "lora/adapter_model.safetensors")
    expect(app.locator("#your-model .problem")).to_contain_text("without its adapter_config.json")
    app.set_input_files("#set-model_files", broken)
    expect(app.locator("#upload-list li", has_text="adapter_")).to_have_count(2)
    app.click("#run-detector")
    expect(app.locator("[data-panel=detector] .problem")).to_contain_text("damaged")
    app.set_input_files("#set-model_files", tmp_path / "lora/adapter_config.json")
    press(app, "Run with the present ones")
    expect(lead(app, "detector")).to_contain_text("your uploaded model: ✓ exact")
    expect(app.locator("#upload-list li", has_text="adapter_")).to_have_count(2)
    app.locator("[data-filter]").fill("falcon mamba")
    app.locator("[data-figure=architectures] tbody tr:visible button").click()
    expect(app.locator("[data-panel=detector].stale .outdated")).to_contain_text("was “Your model”")
    app.page.keyboard.press("Enter")
    expect(lead(app, "detector")).to_contain_text("tiny:falcon_mamba: ✕ leaks")


@pytest.mark.system
def test_one_model_drives_all_views_of_its_visitor_and_a_folder_that_is_saved_again_is_run_again(
    visit, tokenizer, tmp_path
):
    app = visit("?view=leak")
    tiny_model("mpt", vocab_size=len(tokenizer)).save_pretrained(folder := tmp_path / "own")
    tokenizer.save_pretrained(folder)
    app.fill("#set-model", str(folder))
    app.press("#set-model", "Enter")
    expect(current(app, "model")).to_contain_text("mpt, with")
    expect(current(app, "leak").locator(".origin")).to_contain_text("/own")
    before = current(app, "leak").locator("[data-figure=losses]").inner_text()
    open_view(app, "Pack")
    expect(current(app, "pack").locator(".origin")).to_contain_text("/own")
    tiny_model("llama", vocab_size=len(tokenizer)).save_pretrained(folder)
    open_view(app, "Leak")
    expect(current(app, "model")).to_contain_text("llama, with")
    assert current(app, "leak").locator("[data-figure=losses]").inner_text() != before
    app.set_input_files("#set-model_files", sorted(folder.iterdir()))
    expect(app.locator("#upload-list li", has_text="config.json").first).to_be_visible()
    expect(current(reloaded(app), "leak").locator(".origin")).to_contain_text("your uploaded model")
    expect(app.locator(".problem, .toast-body, #notices *")).to_have_count(0)
    expect(visit().locator("#upload-list li")).to_have_count(0)
