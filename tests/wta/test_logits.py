"""Outside a cross-entropy, a training head's output is the dense layer's."""

import copy
import io
import pickle
import random
import re
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift import HashedAdamW, HashedSGD, WTAHashHead, swap_head
from tests.support import DEVICE, HALF, assert_near, profiled_ops

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*compute all its logits", "ignore:.*expanded tensors"
)
CLASSES = 12


def twins(num_active=4, kind=nn.Linear, **settings):
    dense = kind(8, CLASSES)
    return swap_head(copy.deepcopy(dense), num_active=num_active, **settings), dense


def products(log):
    return log.count("aten::addmm")


def ramp(*shape):
    return torch.arange(torch.Size(shape).numel()).cos().view(shape)


def saved_and_loaded(z):
    torch.save(z, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def written_through_numpy(z):
    if z.is_cpu:
        z.detach().numpy()[..., :1] = 0.5
    return z


def set_item(z):
    z[..., -1:] = 0.25
    return z


def replaced_data(z):
    z.data = z.detach().cos()
    return z


LAZY = {
    "scaled": lambda z, s, b: z * 1.5,
    "divided": lambda z, s, b: z / 4,
    "learned scale": lambda z, s, b: s * z,
    "learned temperature": lambda z, s, b: z / s,
    "learned bias": lambda z, s, b: z + b[: z.size(-1)] if z.size(-1) <= len(b) else z,
    "tanh": lambda z, s, b: z.tanh(),
    "double": lambda z, s, b: z.double(),
    "float": lambda z, s, b: z.float(),
    "clone": lambda z, s, b: z.clone(),
    "contiguous": lambda z, s, b: z.contiguous(),
    "rows": lambda z, s, b: z.reshape(-1, z.size(-1)),
    "unsqueezed": lambda z, s, b: z[None],
    "sliced": lambda z, s, b: z[..., 1:, :] if z.dim() > 1 and z.size(-2) > 1 else z,
    "strided": lambda z, s, b: z[::2] if z.dim() > 1 else z,
    "selected": lambda z, s, b: z[-1] if z.dim() > 1 else z,
    "indexed": lambda z, s, b: z[torch.tensor([0, -1, 0])] if z.dim() > 1 else z,
    "masked": lambda z, s, b: z[ramp(len(z)) > 0] if z.dim() > 1 else z,
    "permuted": lambda z, s, b: z.transpose(0, 1) if z.dim() > 2 else z,
    "turned and copied": lambda z, s, b: z.transpose(0, -1).contiguous().transpose(0, -1),
}
OTHERS = {
    "mul_": lambda z: z.mul_(2),
    "tanh_": lambda z: z.tanh_(),
    "add_": lambda z: z.add_(ramp(z.size(-1))),
    "relu_": lambda z: z.relu_(),
    "masked_fill_": lambda z: z.masked_fill_(ramp(*z.shape) > 0.5, -1),
    "unsqueeze_": lambda z: z.clone().unsqueeze_(0),
    "transpose_": lambda z: z[..., :].transpose_(0, -1),
    "set item": set_item,
    "data": replaced_data,
    "data in place": lambda z: z.data.sub_(1),
    "out": lambda z: torch.sin(z.detach() + 1, out=z.detach()),
    "numpy": written_through_numpy,
    "tolist": lambda z: torch.tensor(z.tolist()),
    "pickle": lambda z: pickle.loads(pickle.dumps(z)),
    "torch.save": saved_and_loaded,
    "deepcopy": lambda z: copy.deepcopy(z.detach()),
    "detach": lambda z: z.detach(),
    "transposed": lambda z: z.transpose(0, -1),
    "flat": lambda z: z.flatten(),
    "some classes": lambda z: z[..., ::2],
    "chunk": lambda z: z.chunk(2, -1)[-1],
    "expanded": lambda z: z.expand(2, *z.shape),
    "softmax": lambda z: z.softmax(-1),
    "log_softmax": lambda z: z.log_softmax(-1),
    "log_softmax of rows": lambda z: z.log_softmax(0),
    "negative": lambda z: -z,
    "weighted": lambda z: z * ramp(*z.shape),
    "full_like": lambda z: torch.full_like(z, 2) * z,
    "square": lambda z: z * z,
    "sum": lambda z: z.sum(0, keepdim=True),
    "sorted": lambda z: z.sort(-1).values,
    "cat": lambda z: torch.cat([z, z + 1]),
    "bits": lambda z: z.detach().view(torch.int32 if z.itemsize == 4 else torch.int64).sign() * 1.0,
}


def run_chain(layer, seed, operations, finish):
    """Each operation takes any earlier result, so views and copies outlive writes to their base."""
    chance, x = random.Random(seed), ramp(3, 4, 8).requires_grad_()
    scale, bias = torch.tensor(1.3, requires_grad=True), ramp(CLASSES).requires_grad_()
    results, names = [layer(x)], []
    for _ in range(chance.randint(1, 6)):
        names.append(name := chance.choice(sorted(operations)))
        operand = chance.choice([results[-1], results[-1], *results])
        try:
            extra = (scale, bias) if name in LAZY else ()
            results.append(operations[name](operand, *extra))
        except RuntimeError:
            names.append("refused")
    try:
        leaves = x, scale, bias, *layer.parameters()
        grads = torch.autograd.grad(finish(results), leaves, allow_unused=True)
    except RuntimeError as error:
        if not re.search("modified|[vV]iew|single memory location", str(error)):
            raise
        grads = ["refused"]
    if operations is LAZY and isinstance(layer, WTAHashHead):
        assert not layer.selector.has_warned or "hooked" in finish.__name__, names
    return names, [z.detach() + 0 for z in results], [z.requires_grad for z in results], grads


def assert_same_chain(found, expected):
    """Where torch refuses the dense backward pass after a write, the head need not."""
    assert found[0] == expected[0]
    if expected[3][0] != "refused":
        options = {"atol": 1e-4, "rtol": 1e-4, "msg": lambda text: f"{found[0]}: {text}"}
        torch.testing.assert_close(found[1:], expected[1:], **options)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_chains_of_operations_give_the_dense_values_and_gradients(first):
    def finish(results):
        return sum((z * ramp(*z.shape) + 1).sum() for z in results if z.requires_grad)

    head, dense = twins()
    for seed in range(first, first + 100):
        assert_same_chain(*(run_chain(m, seed, LAZY | OTHERS, finish) for m in (head, dense)))
    assert not head.samples_seen


@pytest.mark.slow
def test_chains_that_keep_the_classes_reach_the_loss_unbuilt():
    def finish(results):
        total = 0
        for z in results[-2:]:
            y = torch.arange(z[..., 0].numel()).view(z.shape[:-1]) % CLASSES
            total += F.cross_entropy(z.movedim(-1, min(z.dim() - 1, 1)), y, label_smoothing=0.1)
            total -= z.log_softmax(-1).gather(-1, y[..., None]).mean()
        return total

    def hooked(results):
        results[-1].register_hook(lambda grad: grad + 0)  # which makes it dense on the way
        return finish(results)

    for seed in range(120):
        head, dense = twins(CLASSES)
        end = hooked if seed % 4 == 0 else finish
        expected = run_chain(dense, seed, LAZY, end)
        with profiled_ops() as log:
            found = run_chain(head, seed, LAZY, end)
        assert_same_chain(found, expected)
        assert head.samples_seen and (end is hooked or "lit_shift::sparse_linear_grad" in log), (
            found[0]
        )


def test_what_is_known_without_computing_and_the_one_warning():
    head, dense = twins()
    x = torch.randn(2, 3, 8)
    with profiled_ops() as log, torch.autocast(DEVICE, HALF):
        z = head(x)
        assert (z.shape, z.dtype, z.device, z.stride()) == ((2, 3, 12), HALF, x.device, (36, 12, 1))
        assert torch.zeros_like(z).device == z.new_ones(2).device == x.device
        assert z.requires_grad and z.is_contiguous() and len(z) == 2
        expected = dense(x)
    assert products(log) == 1
    with (
        pytest.warns(UserWarning, match="argmax made the hashed head") as said,
        profiled_ops() as log,
    ):
        found = z.argmax(-1), z.float() + 0, head(x).sum()
    assert len(said) == 1 and said[0].filename == __file__
    assert products(log) == 2 and torch.equal(found[1], expected.float())
    assert f"{z[0, 0, 0]:.2f}" == f"{expected[0, 0, 0]:.2f}" and "tensor(" in repr(z)
    with torch.inference_mode():
        assert torch.equal(z[:, 1:].reshape(-1).float(), expected[:, 1:].reshape(-1).float())
    with torch.no_grad():
        assert type(head(x)) is torch.Tensor


def test_code_that_takes_their_pointer_behind_torchs_back_gets_an_error():
    other = torch.zeros(2, CLASSES)
    other.data = twins()[0](torch.randn(2, 8)).detach()
    with pytest.raises(RuntimeError, match=r"Give it `logits \+ 0`"):
        other.sum()


def test_reshaping_in_place_under_a_view_is_refused():
    logits = twins()[0](torch.randn(CLASSES, 8))
    with pytest.raises(RuntimeError, match="a view or the graph refers to; use t"):
        _ = logits[1:], logits.t_()


def test_a_convolution_and_other_transforms():
    head, dense = twins(kind=partial(nn.Conv2d, kernel_size=1))
    x = torch.randn(2, 8, 3, 2)
    assert_near(head(x).view(2, -1), dense(x).view(2, -1))
    head, dense = twins()
    x = torch.randn(3, 8)
    assert_near(*(torch.func.jacrev(m)(x) for m in (head, dense)))
    assert_near(torch.vmap(head)(x), dense(x))
    assert head.to("meta")(x.to("meta")).shape == (3, CLASSES)


@pytest.mark.parametrize("loss", ["cross_entropy", "square"])
def test_hooks_and_second_derivatives(loss):
    def grads(layer):
        x = ramp(3, 8).requires_grad_()
        (z := layer(x)).retain_grad()
        factors = ramp(CLASSES)  # a GPU's hooks run in a thread that has no default device
        z.register_hook(lambda grad: grad * factors)
        value = z.square().sum() if loss == "square" else F.cross_entropy(z, torch.arange(3))
        (first,) = torch.autograd.grad(value, x, create_graph=True)
        (value + first.square().sum()).backward()
        return z.grad + 0, x.grad, layer.weight.grad, layer.bias.grad

    torch.testing.assert_close(*map(grads, twins(CLASSES)))


def by_hand(head):
    def step():
        for parameter in head.parameters():
            parameter.data -= parameter.grad

    return step


STEPS = {
    "HashedSGD": lambda head: HashedSGD(head, 1.0).step,
    "HashedAdamW": lambda head: HashedAdamW(head, 1.0).step,
    "SGD": lambda head: torch.optim.SGD(head.parameters(), 1.0).step,
    "fused AdamW": lambda head: torch.optim.AdamW(head.parameters(), 1.0, fused=True).step,
    "by hand": by_hand,
    "loading": lambda head: lambda: head.load_state_dict(nn.Linear(8, 300).state_dict()),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("read", ["after each step", "at the end", "never"])
def test_logits_that_are_read_after_a_step_are_those_of_their_forward_pass(name, read):
    head, x, y = WTAHashHead(8, 300, num_active=4), torch.empty(2, 3, 8), torch.arange(3)
    step, held, expected = STEPS[name](head), [], []
    for _ in range(3):
        head.zero_grad()
        expected += list(head.to_linear()(x.normal_()).detach() / 2)
        with profiled_ops() as log:
            for rows in x:
                F.cross_entropy(logits := head(rows), y).backward()
                held.append(logits.detach() / 2)
            step()
        assert read == "at the end" or not products(log)
        assert not torch.equal(head.to_linear()(x[1]) / 2, expected[-1])
        if read == "after each step":
            assert_near(torch.stack(held[-2:]), torch.stack(expected[-2:]))
        elif read == "never":
            source = weakref.ref(logits.note.source)
            del logits, held[:]
            assert source() is None
    if read == "at the end":
        assert_near(torch.stack(held), torch.stack(expected))
        assert_near(F.cross_entropy(logits, y), F.cross_entropy(2 * expected[-1], y))


@pytest.mark.parametrize("name", ["HashedAdamW", "fused AdamW"])
def test_logits_that_a_closure_made_are_kept_too(name):
    head, x, held = WTAHashHead(8, 300, num_active=4), torch.randn(3, 8), []

    def closure():
        held[:] = head(x), head.to_linear()(x)
        F.cross_entropy(held[0], torch.arange(3)).backward()

    step = STEPS[name](head)
    for call in (lambda: step(closure), lambda: step(closure=closure)):
        call()
        assert_near(*held)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda weight: weight.data])
def test_any_other_write_to_the_weight_makes_reading_an_error(alias):
    head = twins()[0]
    logits = head(torch.randn(3, 8))
    alias(head.weight).mul_(2)
    with pytest.raises(ValueError, match="written to, and not by an optimizer"):
        logits.argmax(1)


def test_logits_that_a_captured_graph_never_computed_cannot_be_read_after_it(monkeypatch):
    head, x = twins()[0], torch.randn(3, 8)
    with monkeypatch.context() as capture:
        capture.setattr("lit_shift.functional.lazy.weight._is_capturing", lambda _: True)
        unread, read = head(x), head(x) + 0
    assert_near(read, head.to_linear()(x))
    with pytest.raises(ValueError, match="inside the capture"):
        unread.argmax(1)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_exact_eval_the_best_classes_are_searched_and_all_else_is_exact(context):
    head = WTAHashHead(16, 500, num_active=6, scoring="votes", exact_eval=False).eval()
    x = torch.randn(2, 9, 16)
    with context():
        values, classes = head.topk(x, 3)
        with profiled_ops() as log:
            z = head(x)
            torch.testing.assert_close(tuple(z.topk(3)), (values, classes))
            assert torch.equal(z[:, -1].float().argmax(dim=-1), classes[:, -1, 0])
            assert_near(z.transpose(1, 2).max(1).values, values[..., 0])
        assert not products(log)
        assert_near(z.softmax(-1), head.to_linear()(x).softmax(-1))
