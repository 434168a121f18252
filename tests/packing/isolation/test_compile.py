"""`torch.compile`: exact, with no break inside a decoder layer, and few graphs however the rows vary."""

import numpy as np
import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import packing
from packing.models.random_models import tiny_model
from tests.stand_ins import pretend_gpu, torch_flash
from tests.support import error, make_family, make_features, run_alone, run_packed, run_padded

SIDE_EFFECTS = "skip_fwd_side_effects_in_bwd_under_checkpoint"
RANDOM = np.random.default_rng(0)
ROWS = [make_features(RANDOM.integers(2, 30, RANDOM.integers(1, 7)).tolist()) for _ in range(12)]


@pytest.fixture
def graphs():
    torch.compiler.reset()
    # transformers' own attention sets a context variable, which a compiled checkpoint refuses without this.
    with torch._dynamo.config.patch({SIDE_EFFECTS: True} if hasattr(torch._dynamo.config, SIDE_EFFECTS) else {}):
        yield []
    torch.compiler.reset()


def compiled(model, graphs, per_layer=False):
    def backend(graph, inputs):
        graphs.append(graph)
        return aot_eager(graph, inputs)

    for module in model.model.layers if per_layer else [model]:
        module.compile(backend=backend, fullgraph=per_layer)
    return model


def attention_calls(graph):
    nodes = [node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    return sum("packing.attention" in str(node.target) for node in nodes)


def with_all_ones_mask(model, features):
    """With this mask a Llama that is not isolated leaks, so these tests fail if compiling undoes `isolate`."""
    batch = packing.collate(features)
    return model(**batch, attention_mask=torch.ones_like(batch["input_ids"]))


@pytest.mark.sample("llama-True-True")
@pytest.mark.parametrize(
    ("architecture", "per_layer", "checkpointing"),
    [("llama", False, False), ("llama", True, True), ("mistral", False, True)],
)
def test_packed_rows(graphs, architecture, per_layer, checkpointing):
    if checkpointing and not hasattr(torch._dynamo.config, SIDE_EFFECTS):
        pytest.skip("this torch cannot compile transformers' checkpointed layers")
    model = tiny_model(architecture, num_hidden_layers=2).train()
    wanted = [run_alone(model, features) for features in ROWS]
    assert error(with_all_ones_mask(model, ROWS[0]).logits[0], wanted[0][0]) > 0.01
    if checkpointing:
        model.gradient_checkpointing_enable()
    compiled(packing.isolate(model), graphs, per_layer)
    for features, alone in zip(ROWS, wanted, strict=True):
        assert max(map(error, run_packed(model, features), alone)) < 1e-4
    assert len(graphs) <= 8
    assert set(map(attention_calls, graphs)) - {0} == {1 if per_layer else 2}  # whole layers, and all of them
    assert error(with_all_ones_mask(model, ROWS[0]).logits[0], wanted[0][0]) < 1e-4


def test_shared_prefixes(graphs):
    model = tiny_model("llama", num_hidden_layers=2)
    families = [make_family(scale)[:size] for scale, size in ((1, 6), (2, 3), (3, 4), (2, 5))]
    wanted = [run_alone(model, features) for features in families]
    compiled(packing.autopack(model), graphs)
    for features, alone in zip(families, wanted, strict=True):
        assert max(map(error, run_padded(model, features, "both"), alone)) < 1e-4
    assert len(graphs) <= 8 and set(map(attention_calls, graphs)) - {0} == {2}
    assert "sdpa" in packing.explain(model).kernels


def test_cuda_graphs_leave_out_the_operators_that_read_the_row_on_the_host(graphs):
    run_padded(compiled(packing.autopack(tiny_model("llama", num_hidden_layers=1)), graphs), make_family())
    assert any(map(attention_calls, graphs))
    for operator in (torch.ops.packing.attention, torch.ops.packing.attention_backward):
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.slow
@pytest.mark.parametrize("kernel", ["torch_varlen", "flash_attention_4"])  # one is traced, and one cannot be
def test_fused_kernels(graphs, monkeypatch, kernel):
    model = tiny_model("llama", num_hidden_layers=1)
    wanted = [run_alone(model, features) for features in ROWS[:2]]
    compiled(packing.isolate(model), graphs)
    pretend_gpu(monkeypatch, (9, 0), kernel)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", torch.compiler.disable(torch_flash))
    for features, alone in zip(ROWS, wanted, strict=False):
        with torch.autocast("cpu", torch.float16):
            assert max(map(error, run_packed(model, features), alone)) < 0.01
    assert [*packing.explain(model).kernels] == [kernel]
    assert any(map(attention_calls, graphs)) == (kernel == "flash_attention_4")


@pytest.mark.slow
def test_a_model_with_cut_modules(graphs):
    model = tiny_model("lfm2")
    wanted = [run_alone(model, features) for features in ROWS[:3]]
    compiled(packing.isolate(model), graphs)
    for features, alone in zip(ROWS, wanted, strict=False):
        assert max(map(error, run_packed(model, features), alone)) < 1e-4
    assert graphs


def test_another_model_in_the_process_still_compiles_to_one_graph(graphs):
    packing.isolate(tiny_model("llama", num_hidden_layers=1))
    model, ids = tiny_model("llama", num_hidden_layers=1), torch.arange(20, 30)[None]
    whole = torch.compile(model, backend="eager", fullgraph=True)
    assert torch.equal(whole(ids, use_cache=False).logits, model(ids, use_cache=False).logits)
