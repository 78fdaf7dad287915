"""The fused path against the same model run layer by layer."""

import copy
import pickle
from functools import partial

import pytest
import timm
import torch
import torch.nn.functional as F
from timm.utils import freeze
from torch import nn
from torch.nn.utils import prune

from lit_shift import ShiftConv2d
from tests.samples import TINY
from tests.support import OpLog, assert_near, scramble_norms, using_backend


def tiny(**kwargs):
    return scramble_norms(timm.create_model("addressnet_20", num_classes=5, **TINY, **kwargs))


def step(model, x, backend):
    """The output, every gradient and every buffer after one pass on a copy."""
    model = copy.deepcopy(model) if isinstance(model, nn.Module) else model()
    torch.manual_seed(1)
    with using_backend(backend), OpLog() as log:
        out = model(x)
        out.float().square().sum().backward()
    grads = [p.grad for p in model.parameters() if p.requires_grad]
    return [out.detach(), *grads, *model.buffers()], log.ours


def assert_same_step(model, x):
    (actual, ops), (expected, _) = step(model, x, "native"), step(model, x, "reference")
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, 2e-4)
    return ops


def test_a_training_step_is_four_ops():
    ops = assert_same_step(tiny(), torch.randn(4, 3, 9, 6))
    assert ops == ["stem", "blocks", "blocks_grad", "stem_grad"]


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ["shiftresnet_20", "shiftresnet_32_four", "shiftresnet_32_nine"])
@pytest.mark.parametrize("training", [True, False])
def test_a_padded_shift_is_fused_until_its_planes_are_too_small(name, training):
    stages = [[12, 2, 1, 2, 2], [16, 2, 2, 2, 2]]
    options = {"num_classes": 5, "stages": stages, "stem_width": 12, "drop_path_rate": 0.3}
    model = scramble_norms(timm.create_model(name, **options)).train(training)
    assert "blocks_grad" in assert_same_step(model, torch.randn(4, 3, 9, 6))
    assert "blocks" in assert_same_step(model, torch.randn(4, 3, 9, 4))
    assert "blocks" not in assert_same_step(model, torch.randn(4, 3, 9, 2))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "x",
    [
        torch.randn(0, 3, 8, 8),
        torch.randn(1, 3, 8, 5),
        torch.randn(32, 3, 1, 1),
        torch.randn(3, 3, 1, 19),
        torch.randn(3, 3, 7, 6).contiguous(memory_format=torch.channels_last),
        torch.randn(3, 4, 14, 6)[:, 1:, ::2],
    ],
)
def test_odd_inputs(x, training):
    model = tiny().train(training).to(memory_format=torch.channels_last)
    assert bool(assert_same_step(model, x)) == (len(x) > 0)


def test_training_on_a_single_value_per_channel_is_batch_norms_error():
    with pytest.raises(ValueError, match="more than 1 value per channel"):
        tiny()(torch.randn(1, 3, 2, 2))


def test_float64_keeps_its_precision():
    model, x = tiny().double().eval(), torch.randn(1, 3, 3, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(model, x, nondet_tol=1e-12)  # a GPU's gather adds atomically


@pytest.mark.cpu_kernels
def test_autocast_is_at_least_as_precise_as_plain_pytorch():
    model, x = tiny(), torch.randn(4, 3, 8, 8)
    exact, _ = step(model, x, "reference")
    with torch.autocast("cpu"):
        (ours, ops), (plain, _) = step(model, x, "native"), step(model, x, "reference")
    assert "blocks_grad" in ops
    assert ours[0].dtype == plain[0].dtype == torch.bfloat16
    for i in (0, 1):
        assert (ours[i] - exact[i]).norm() <= (plain[i] - exact[i]).norm()


def test_a_sample_never_depends_on_its_neighbours_in_eval_mode():
    model, x = tiny().eval(), torch.randn(5, 3, 7, 9)
    with torch.no_grad():
        alone = model.forward_features(x[2:3])
        x[[0, 1, 3, 4]] = torch.nan
        assert torch.equal(model.forward_features(x)[2:3], alone)


def test_a_step_repeats_bit_for_bit():
    model, x = tiny(), torch.randn(9, 3, 8, 8)
    (first, _), (second, _) = step(model, x, "native"), step(model, x, "native")
    assert all(map(torch.equal, first, second))


def norms(model):
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm2d)]


def double_output(module, args, out):
    return 2 * out


FUSED = {
    "one frozen batch-norm": lambda m: m.stages[0][1].bn1.eval(),
    "all batch-norms frozen": lambda m: [n.eval().requires_grad_(False) for n in norms(m)],
    "cumulative average": lambda m: [setattr(n, "momentum", None) for n in norms(m)],
    "other momentum and eps": lambda m: vars(m.stages[0][0].bn2).update(momentum=0.5, eps=0.3),
    "frozen stem": lambda m: m.stem.requires_grad_(False),
    "stochastic depth": lambda m: setattr(m.stages[0][1].drop_path, "drop_prob", 0.5),
    "hook on a block": lambda m: m.stages[0][1].register_forward_hook(double_output),
    "hook on a stage": lambda m: m.stages[0].register_forward_hook(double_output),
}


@pytest.mark.parametrize("change", FUSED)
def test_changes_that_keep_every_block_on_the_kernels(change):
    model = tiny()
    FUSED[change](model)
    x = torch.randn(6, 3, 6, 6)
    assert_same_step(model, x)
    with OpLog() as log:
        model(x)
    assert "aten::convolution" not in log.names


def test_gradient_checkpointing_changes_neither_gradients_nor_running_statistics():
    model, x = tiny(drop_path_rate=0.5), torch.randn(6, 3, 6, 6)
    expected, _ = step(model, x, "reference")
    model.set_grad_checkpointing()
    actual, ops = step(model, x, "native")
    assert ops.count("blocks") == 6
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, 2e-4)


UNFUSED = {
    "forward hook": lambda b: b.bn1.register_forward_hook(double_output),
    "pre-hook": lambda b: b.shift.register_forward_pre_hook(lambda m, args: args[0] + 1),
    "backward hook": lambda b: b.conv2.register_full_backward_hook(lambda m, i, o: (2 * i[0],)),
    "pruning": lambda b: prune.l1_unstructured(b.conv1, "weight", 0.5),
    "parametrisation": lambda b: nn.utils.parametrizations.weight_norm(b.conv2),
    "other activation": lambda b: setattr(b, "act2", nn.GELU()),
    "other pooling": lambda b: setattr(b, "shortcut", nn.AvgPool2d(2)),
    "a bias": lambda b: setattr(b, "conv1", nn.Conv2d(12, 24, 1, groups=3)),
    "other groups": lambda b: setattr(b, "conv1", nn.Conv2d(12, 24, 1, bias=False)),
    "no running statistics": lambda b: setattr(
        b, "bn1", nn.BatchNorm2d(24, track_running_stats=False)
    ),
    "patched forward": lambda b: setattr(b.act1, "forward", torch.tanh),
    "timm's freeze": lambda b: freeze(b),
    "SyncBatchNorm": lambda b: nn.SyncBatchNorm.convert_sync_batchnorm(b),
}


@pytest.mark.parametrize("change", UNFUSED)
def test_a_changed_layer_takes_effect(change):
    def changed():
        torch.manual_seed(0)
        model = tiny()
        UNFUSED[change](model.stages[1][0])
        return model

    assert assert_same_step(changed, torch.randn(4, 3, 6, 6)).count("blocks") == 1


@pytest.mark.parametrize("change", ["stride", "moves"])
def test_a_reconfigured_shiftresnet_block_runs_its_layers(change):
    block = timm.create_model("shiftresnet_20").stages[0][0]
    if change == "stride":
        block.conv2.stride = 1
    else:
        block.shift.moves = [2 * step for step in block.shift.moves]
    assert not assert_same_step(block, torch.randn(2, 16, 5, 5))


def test_a_removed_hook_restores_the_fused_path():
    model, seen = tiny(), []
    with nn.modules.module.register_module_forward_hook(lambda m, *_: seen.append(m)):
        model(torch.randn(2, 3, 4, 4))
    assert all(norm in seen for norm in norms(model))
    assert step(model, torch.randn(2, 3, 4, 4), "native")[1].count("blocks") == 1


def test_a_weights_subclass_reaches_the_output():
    class Marked(torch.Tensor):
        pass

    block, conv = tiny().stages[0][0], ShiftConv2d(12, 4)
    for module, layer in ((block, block.conv1), (conv, conv)):
        layer.weight = nn.Parameter(layer.weight.detach().as_subclass(Marked))
        with torch.no_grad():
            assert type(module(torch.randn(2, layer.in_channels, 4, 4))) is Marked


def test_copies_are_independent():
    model, x = tiny().eval(), torch.randn(2, 3, 6, 6)
    expected = model(x)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    nn.init.zeros_(model.stages[0][0].conv1.weight)
    assert not torch.equal(model(x), expected)
    assert all(torch.equal(twin(x), expected) for twin in copies)


def test_gradients_of_the_image_and_function_transforms():
    model, x = tiny().eval(), torch.randn(3, 3, 5, 5, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).sum(), x)
    per_sample = torch.func.vmap(torch.func.grad(lambda image: model(image[None]).sum()))(
        x.detach()
    )
    assert_near(per_sample, expected)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x.detach(), torch.ones_like(x))
        tangent = torch.autograd.forward_ad.unpack_dual(model(dual)).tangent
    assert_near(tangent.sum(), expected.sum())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("name", ["addressnet_20", "shiftresnet_20"])
def test_a_batch_of_backward_passes(name):
    options = {"num_classes": 0, "global_pool": "", "stages": [[12, 1, 1, 2, 2]], "stem_width": 12}
    model = nn.Sequential(timm.create_model(name, **options), ShiftConv2d(12, 4))
    out, grads = model(torch.randn(2, 3, 5, 5)), torch.randn(3, 2, 4, 5, 5)
    backward = partial(torch.autograd.grad, out, list(model.parameters()), retain_graph=True)
    expected = [torch.stack(each) for each in zip(*map(backward, grads), strict=True)]
    for actual in (backward(grads, is_grads_batched=True), torch.vmap(backward)(grads)):
        for a, b in zip(actual, expected, strict=True):
            assert_near(a, b, 2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiles_whole_and_keeps_the_kernels(backend, dynamic):
    model, x = tiny(), torch.randn(4, 3, 6, 6)
    expected, _ = step(model, x, "reference")
    compiled = torch.compile(model, fullgraph=True, backend=backend, dynamic=dynamic)
    with torch.profiler.profile() as profile:
        out = compiled(x)
        out.square().sum().backward()
    assert {"lit_shift::blocks", "lit_shift::blocks_grad"} <= {e.name for e in profile.events()}
    actual = [out, *(p.grad for p in model.parameters()), *model.buffers()]
    for a, b in zip(actual, expected, strict=True):
        assert_near(a, b, 2e-4)
    model.eval()
    with torch.no_grad():
        assert_near(compiled(x[:3, :, 1:]), model(x[:3, :, 1:]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["addressnet_20", "enhanced_addressnet_20"])
def test_training_agrees_with_the_reference_step_by_step(name):
    """Both take each step from the same state; left apart, any two roundings drift chaotically."""
    models = {backend: timm.create_model(name) for backend in ("native", "reference")}
    optimizers = {
        backend: torch.optim.SGD(model.parameters(), 0.02, momentum=0.9, weight_decay=5e-4)
        for backend, model in models.items()
    }
    images, labels = torch.randn(32, 3, 12, 12), torch.randint(10, (32,))
    history, errors = [], []
    for index in range(30):
        models["reference"].load_state_dict(models["native"].state_dict())
        optimizers["reference"].load_state_dict(copy.deepcopy(optimizers["native"].state_dict()))
        batch, losses = slice(index % 2, None, 2), {}
        for backend, model in models.items():
            with using_backend(backend):
                optimizers[backend].zero_grad()
                losses[backend] = F.cross_entropy(model(images[batch]), labels[batch])
                losses[backend].backward()
                optimizers[backend].step()
        assert_near(losses["native"], losses["reference"], 5e-6)
        history.append(losses["native"].item())
        ours, theirs = (model.state_dict() for model in models.values())
        assert [(k, v.shape, v.dtype) for k, v in ours.items()] == [
            (k, v.shape, v.dtype) for k, v in theirs.items()
        ]
        errors.append(max((ours[key] - theirs[key]).abs().max().item() for key in ours))
    # Now and then a ReLU input is within rounding of zero, and falls on different sides.
    assert torch.tensor(errors).median() < 2e-6
    assert max(errors) < 2e-3
    assert history[-1] < history[0] / 4
