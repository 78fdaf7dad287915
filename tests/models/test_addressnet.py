"""The architectures, and timm's model contract."""

import numpy as np
import pytest
import timm
import torch
from timm.models import create_feature_extractor, group_parameters
from torch import nn

from lit_shift.functional.moves import NINE_WAYS
from lit_shift.models.layers import FeatureMapShift, Shift
from tests.samples import TINY
from tests.support import OpLog, assert_near, scramble_norms, using_backend

# name: (convolution and classifier weights, multiply-adds)
TABLE = {
    "addressnet_20": (81_420, 21_823_872),
    "addressnet_32": (141_900, 37_306_752),
    "addressnet_44": (202_380, 52_789_632),
    "enhanced_addressnet_20": (182_640, 26_708_736),
    "enhanced_addressnet_32": (327_792, 47_942_400),
    "enhanced_addressnet_44": (472_944, 69_176_064),
    "enhanced_addressnet_a": (3_665_760, 570_968_064),
    "enhanced_addressnet_b": (2_730_336, 412_010_496),
    "enhanced_addressnet_20_concat": (189_360, 29_166_336),
    "addressnet_32_shuffle": (141_900, 37_306_752),
    "addressresnet_32_four": (145_072, 22_862_080),
    "addressresnet_32_nine": (145_072, 22_862_080),
    "shiftresnet_32_four": (145_072, 22_862_080),
    "shiftresnet_32_nine": (145_072, 22_862_080),
    "mobilenet_cifar_32": (337_224, 50_097_024),
    "shiftresnet_20": (187_568, 32_168_192),
    "shiftresnet_56": (574_640, 88_791_296),
    "shiftresnet_110": (1_155_248, 173_725_952),
    "address_mobilenet_025": (226_480, 36_054_016),
    "address_mobilenet_025.untrained_r192": (226_480, 26_522_624),
    "address_mobilenet_025.untrained_r160": (226_480, 18_457_600),
}
every_model = pytest.mark.parametrize("name", TABLE)
OTHER_KINDS = ["enhanced_addressnet_20_concat", "addressnet_32_shuffle", "shiftresnet_32_nine"]
OTHER_KINDS += ["mobilenet_cifar_32", "shiftresnet_20", "address_mobilenet_025"]
each_kind = pytest.mark.parametrize(
    "name", ["addressnet_20", "enhanced_addressnet_b", *OTHER_KINDS]
)


def image(model, batch=2):
    return torch.randn(batch, *model.pretrained_cfg["input_size"])


def test_every_registered_model_is_in_the_table():
    ours = timm.list_models(module=["addressnet", "mobilenet", "shiftresnet"])
    assert set(ours) == {name.split(".")[0] for name in TABLE}


@every_model
def test_weights_and_multiply_adds(name):
    model, counts = timm.create_model(name).eval(), []
    layers = [m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    for layer in layers:
        layer.register_forward_hook(
            lambda m, _, out: counts.append(out.numel() * m.weight[0].numel())
        )
    model(image(model, 1))
    assert (sum(layer.weight.numel() for layer in layers), sum(counts)) == TABLE[name]


@pytest.mark.timm
@pytest.mark.parametrize(
    ("name", "top", "logits"),
    [
        ("addressnet_20", [23, 16, 71], [25.503, 22.792, 20.240]),
        ("addressnet_20.short_cifar100", [16, 22, 1], [16.818, 12.066, 8.194]),
        ("enhanced_addressnet_44", [60, 23, 82], [9.132, 4.372, 3.266]),
    ],
)
def test_the_shipped_weights_load_offline_and_give_their_logits(monkeypatch, name, top, logits):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model = timm.create_model(name, pretrained=True).eval()
    values, classes = model(torch.arange(3072.0).view(1, 3, 32, 32).div(7).sin())[0].topk(3)
    assert classes.tolist() == top
    assert values.tolist() == pytest.approx(logits, abs=2e-3)
    tuned = timm.create_model(name, pretrained=True, num_classes=7, in_chans=1)
    assert torch.equal(tuned.stages[2][2].conv2.weight, model.stages[2][2].conv2.weight)


def test_the_untrained_tag_stays_beside_the_shipped_weights():
    assert timm.create_model("enhanced_addressnet_44.untrained").num_classes == 100
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model("enhanced_addressnet_44.untrained", pretrained=True)


@pytest.mark.parametrize(("depth", "count"), [(20, 192_596), (56, 589_076), (110, 1_183_796)])
def test_shiftresnets_parameters_with_norms_and_bias(depth, count):
    assert sum(p.numel() for p in timm.create_model(f"shiftresnet_{depth}").parameters()) == count


@pytest.mark.parametrize(
    ("name", "moves", "roll"),
    [
        ("addressnet_20", [1, 0, -1, 0, 0, 1, 0, -1] * 3, 24),
        ("enhanced_addressnet_20", [0, 1, 1, 0, 0, -1, -1, 0], 18),
    ],
)
def test_directions_and_channel_shift(name, moves, roll):
    shift = timm.create_model(name).stages[0][1].shift
    assert (shift.moves, shift.roll) == (moves, roll)


@every_model
def test_config_head_and_gradients(name):
    model = timm.create_model(name)
    config, x = model.pretrained_cfg, image(model)
    assert model.get_submodule(config["classifier"]) is model.get_classifier()
    assert model.get_submodule(config["first_conv"]).in_channels == 3
    features = model.forward_features(x)
    assert features.shape[1:] == (model.num_features, *config["pool_size"])
    assert model.forward_head(features, pre_logits=True).shape == (2, model.head_hidden_size)
    logits = model.forward_head(features)
    assert logits.shape == (2, config["num_classes"]) == (2, model.num_classes)
    logits.square().sum().backward()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in model.parameters())


@pytest.mark.timm
@each_kind
def test_constructor_arguments_and_other_sizes(name):
    model = timm.create_model(
        name, num_classes=7, in_chans=1, global_pool="catavgmax", drop_rate=0.2, drop_path_rate=0.3
    )
    assert model(torch.randn(2, 1, 45, 70)).shape == (2, 7)
    assert model.head.drop.p == 0.2
    assert model.head_hidden_size == model.head.fc.in_features == 2 * model.num_features
    rates = [m.drop_prob for m in model.modules() if isinstance(m, timm.layers.DropPath)]
    assert max(rates, default=0) == pytest.approx(
        0 if "mobile" in name or "concat" in name else 0.3
    )
    headless = timm.create_model(name, num_classes=0, global_pool="")
    assert headless(image(headless)).shape[2:] == headless.pretrained_cfg["pool_size"]


@pytest.mark.timm
@each_kind
def test_reset_classifier(name):
    model = timm.create_model(name).double().eval()
    x = torch.randn(2, 3, 32, 32).double()
    model.reset_classifier(3)
    assert model(x).shape == (2, 3)
    assert not any(m.training for m in model.modules())
    model.reset_classifier(0)
    assert model(x).shape == (2, model.num_features)
    model.reset_classifier(0, "catavgmax")
    assert model(x).shape == (2, model.head_hidden_size) == (2, 2 * model.num_features)
    model.reset_classifier(0, "")
    assert torch.equal(model(x), model.forward_features(x))


@pytest.mark.parametrize(
    ("name", "channels", "reductions"),
    [
        ("addressnet_20", [48, 60, 96], [1, 2, 4]),
        ("enhanced_addressnet_b", [32, 96, 192, 384, 768], [2, 4, 8, 16, 32]),
        ("shiftresnet_20", [16, 32, 64], [1, 2, 4]),
        ("address_mobilenet_025", [16, 32, 64, 128], [2, 4, 8, 16]),
    ],
)
@pytest.mark.parametrize(
    "how",
    [{}, {"feature_cls": "hook"}, {"feature_cls": "fx"}, {"feature_cfg": {"feature_cls": "fx"}}],
)
def test_feature_levels(name, channels, reductions, how):
    x = torch.randn(2, 3, 64, 64)
    torch.manual_seed(0)
    extractor = timm.create_model(name, features_only=True, **how).eval()
    torch.manual_seed(0)
    model = timm.create_model(name).eval()
    final, levels = model.forward_intermediates(x)
    assert extractor.feature_info.channels() == channels
    assert extractor.feature_info.reduction() == reductions
    assert [tuple(level.shape[1:3]) for level in levels] == [
        (c, 64 // r) for c, r in zip(channels, reductions, strict=True)
    ]
    for ours, theirs in zip(extractor(x), levels, strict=True):
        assert_near(ours, theirs)
    assert_near(final, model.forward_features(x))

    assert model.prune_intermediate_layers([0, 1]) == [0, 1]
    assert_near(model(x), levels[1])
    (only,) = model.forward_intermediates(x, [0], stop_early=True, intermediates_only=True)
    assert torch.equal(only, levels[0])


def test_group_matcher_orders_the_blocks():
    model = timm.create_model("addressnet_20")
    fine, coarse = (group_parameters(model, model.group_matcher(c)) for c in (False, True))
    assert (len(fine), len(coarse)) == (1 + 9 + 1, 1 + 3 + 1)
    assert all(name.startswith("stages.1.0.") for name in fine[4])


def test_gradient_checkpointing_saves_less():
    def saved_bytes(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes), lambda t: t
        ):
            model(image(model, 8))
        return sum(sizes)

    model = timm.create_model("addressnet_20")
    plain = saved_bytes(model)
    model.set_grad_checkpointing()
    assert saved_bytes(model) < 0.7 * plain


@pytest.mark.timm
def test_local_weights_load_and_missing_ones_are_an_error(tmp_path):
    model = scramble_norms(timm.create_model("addressnet_20"))
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    overlay = {"file": str(tmp_path / "weights.pt")}
    loaded = timm.create_model(
        "addressnet_20", pretrained=True, pretrained_cfg_overlay=overlay, cache_dir=tmp_path
    )
    assert torch.equal(loaded.stem.bn.bias, model.stem.bn.bias)
    with pytest.raises(RuntimeError, match="No pretrained weights"):
        timm.create_model("enhanced_addressnet_a", pretrained=True)


def test_it_builds_and_runs_on_the_meta_device():
    model = timm.create_model("addressnet_20", device="meta")
    assert model(torch.empty(2, 3, 32, 32, device="meta")).shape == (2, 100)


@pytest.mark.parametrize(
    "convert",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.jit.script(torch.fx.symbolic_trace(model)),
        lambda model, x: torch.export.export(model, (x,)).module(),
    ],
)
def test_graphs_hold_no_custom_op_and_give_the_same_result(convert):
    model = scramble_norms(timm.create_model("addressnet_20", **TINY)).eval()
    converted, fresh = convert(model, torch.randn(2, 3, 9, 8)), torch.randn(2, 3, 9, 8)
    graph = str(getattr(converted, "inlined_graph", converted.graph))
    assert "lit_shift::" not in graph
    assert "ops.lit_shift" not in graph
    assert_near(converted(fresh), model(fresh))


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_KINDS)
def test_the_other_kinds_script_and_trace(name):
    model, x = scramble_norms(timm.create_model(name)).eval(), torch.randn(2, 3, 9, 8)
    for converted in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert_near(converted(x), model(x))


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("enhanced_addressnet_20_concat", "blocks"),
        ("addressnet_32_shuffle", "shift_conv"),
        ("addressresnet_32_nine", "blocks"),
        ("address_mobilenet_025", "shift_conv"),
    ],
)
def test_those_built_on_address_shift_run_on_the_kernels(name, op):
    model, x = scramble_norms(timm.create_model(name)).eval(), torch.randn(2, 3, 19, 18)
    with OpLog() as log:
        logits = model(x)
    assert op in log.ours
    with using_backend("reference"):
        assert_near(logits, model(x))


def test_feature_map_shift_pads_with_zeros_and_leaves_the_last_channels():
    x = torch.arange(1.0, 10).view(1, 1, 3, 3).expand(1, 10, 3, 3)
    y = FeatureMapShift(10, NINE_WAYS)(x)[0]
    assert y[0].tolist() == [[5, 6, 0], [8, 9, 0], [0, 0, 0]]
    assert y[:, 1, 1].tolist() == [9, 8, 7, 6, 5, 4, 3, 2, 1, 5]
    assert Shift(10, 1, NINE_WAYS)(x)[0, :, 1, 1].tolist() == y[:, 1, 1].tolist()


def test_fx_extracts_a_layer_inside_a_block():
    model = timm.create_model("addressnet_20", **TINY)
    extractor = create_feature_extractor(model, {"stages.0.1.bn1": "middle"})
    assert extractor(torch.randn(2, 3, 5, 5))["middle"].shape == (2, 24, 5, 5)


@pytest.mark.slow
@pytest.mark.cpu_kernels
def test_onnx_export_matches_on_fresh_inputs(tmp_path):
    model = scramble_norms(timm.create_model("addressnet_20", **TINY)).eval()
    path, batch = tmp_path / "model.onnx", ({0: torch.export.Dim("batch")},)
    torch.onnx.export(model, (torch.randn(2, 3, 9, 8),), path, dynamic_shapes=batch, verbose=False)
    import onnxruntime

    runtime, fresh = onnxruntime.InferenceSession(path), torch.randn(5, 3, 9, 8)
    (logits,) = runtime.run(None, {runtime.get_inputs()[0].name: fresh.numpy()})
    np.testing.assert_allclose(logits, model(fresh).detach(), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stem_width": 32}, r"in_channels \(32\) must be .* by groups \(3\)"),
        ({"stem_width": 33}, r"channels \(99\) must be divisible by the number of directions"),
        ({"stem_width": 60}, "cannot narrow"),
        ({"stages": [[36, 1, 2]]}, "a strided one must widen"),
        ({"stages": [[48, 1, 3]]}, "stride must be 1 or 2"),
        ({"stages": []}, "one or more rows"),
    ],
)
def test_impossible_shapes_name_the_constraint(settings, message):
    with pytest.raises(ValueError, match=message):
        timm.create_model("addressnet_20", **settings)
