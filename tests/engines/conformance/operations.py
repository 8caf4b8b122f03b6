"""Ordinary things that a script does to its model and optimizer, for `test_state_machine` to put in any order."""

import contextlib
import copy
import functools
import itertools
import pickle

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from shardwise import PeerError
from tests.engines.batch.programs import LINEAR, OTHERS, samples
from tests.engines.conformance.architectures import ARCHITECTURES
from tests.engines.conformance.harness import ROWS, mse


class Momentum(torch.optim.Optimizer):
    """Not one of torch's, so it is tried at `prepare`."""

    def __init__(self, groups):
        super().__init__(groups, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for group in self.param_groups:
            for one in (one for one in group["params"] if one.grad is not None):
                mean = self.state[one].setdefault("momentum_buffer", torch.zeros_like(one))
                one.sub_(mean.mul_(0.9).add_(self.shaped(one.grad + 0.05 * one)), alpha=group["lr"])
        return loss

    def shaped(self, gradient):
        return gradient


class TrustedMomentum(Momentum):
    def shaped(self, gradient):
        return gradient / (1 + gradient.norm() / 10)


OPTIMIZERS = {
    "elementwise": Momentum,
    "whole tensors": TrustedMomentum,
    "sgd": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9, weight_decay=0.05),
    "foreach": lambda groups: torch.optim.SGD(groups, 0.05, momentum=0.9, weight_decay=0.05, foreach=True),
    # A large eps keeps the gradient's scale in the update, and rounding noise out of it.
    "fused": lambda groups: torch.optim.AdamW(groups, 0.02, eps=0.1, fused=True),
}

#: Smooth, so that rounding decides nothing, and finite on every batch. Microbatches cannot add up those of `OTHERS`.
LOSSES = {
    **{
        name: LINEAR[name]
        for name in ("mean", "sum", "sum over rows", "class weights", "mask", "mask counted in python")
    },
    "padded": lambda out, y: nn.functional.cross_entropy(out, y.argmax(1).where(y[:, 0] > -0.8, -100)),
    **{name: OTHERS[name] for name in ("root", "variance", "advantages")},
}

#: Each is linear, so that it means the same for a gradient that is not yet reduced.
EDITS = {
    "mul_": lambda x: x.mul_(0.5),
    "index": lambda x: x.__setitem__(-1, 0),
    "view": lambda x: x.view(-1)[1::2].neg_(),
    "chunk": lambda x: x.chunk(2)[1].zero_(),
    "copy_": lambda x: x.copy_(x.flip(0)),
    "out": lambda x: torch.mul(x, 0.5, out=x),
    "foreach": lambda x: torch._foreach_mul_([x], 0.5),
    "init": lambda x: nn.init.zeros_(x),
    "detach": lambda x: x.detach().mul_(0.5),
    "data.mul_": lambda x: x.data.mul_(0.5),
    "data.index": lambda x: x.data[1:3].zero_(),
    "data =": lambda x: setattr(x, "data", x.data * 0.5),
    "numpy": lambda x: x.detach().numpy().fill(0),
}


class OutOfMemory(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("out of memory")


def damp(_, __, output):
    """A forward hook that can be pickled with its module."""
    return output * 0.8 if torch.is_tensor(output) else None


class Batches:
    """Without end. `data` is "even" or "uneven" for batches by hand, or the size of a loader's third and last."""

    def __init__(self, run, data):
        self.run, self.data, self.drawn, self.loader = run, data, 0, None
        if isinstance(data, int):
            values = torch.randn(2 * ROWS * run.size + data, 12, generator=torch.Generator().manual_seed(0))
            loader = DataLoader(TensorDataset(*values.split([7, 5], 1)), batch_size=ROWS * len(run.ranks))
            self.loader = loader if run.is_reference else run.engine.prepare_loader(loader)
            self.resume(0)

    def resume(self, drawn):
        """A prepared loader knows its position, and a plain one is read up to it."""
        self.drawn = drawn
        epochs = itertools.chain.from_iterable(itertools.repeat(self.loader))
        self._stream = itertools.islice(epochs, drawn if self.run.is_reference else 0, None)

    def draw(self):
        x, y = self._draw()
        is_cut = not self.run.is_reference and getattr(self.run.engine.options, "context_parallel", None)
        return self.run.engine.split_sequence(x, dim=1) if is_cut else x, y

    def _draw(self):
        self.drawn += 1
        if self.loader is not None:
            return next(self._stream)
        if self.data == "even":
            return self.run.batch(self.drawn)
        parts = [samples(3 + (self.drawn + 2 * rank) % 5, 10 * self.drawn + rank) for rank in self.run.ranks]
        return [torch.cat(tensors) for tensors in zip(*parts, strict=True)]


class Script:
    """Each public method is one operation. `seen` gathers what they read. Without `learns` no step moves a weight."""

    def __init__(self, run, folder, architecture, optimizer, data, loss, learns=True, forgets_aliases=False):
        self.run, self.engine, self.folder, self.kind, self.learns = (
            run,
            run.engine,
            folder,
            optimizer,
            learns,
        )
        #: As where `release` casts the weights back, or brings them from other ranks.
        self.forgets_aliases = forgets_aliases
        self.model = ARCHITECTURES[architecture]()
        self.model, self.optimizer = self.engine.prepare(self.model, self._new_optimizer())
        self.seen, self.handles, self.batches = [], [], Batches(run, data)
        self.loss = lambda output, y: LOSSES[loss](output.float(), y)
        self.saved = self.saved_position = self.shadow = self.kept = self.teacher = self.critic = None
        self.keeps_a_gradient = False

    def train(self):
        self.backward("forward_backward")
        self.step("engine")
        self.zero_grad("optimizer")

    def backward(self, how):
        if how == "accumulate":
            microbatches = [self.batches.draw(), self.batches.draw()]
            for x, y in self.engine.accumulate(microbatches):
                self.engine.forward_backward(self.model, x, y, self.loss)
            return
        x, y = self.batches.draw()
        if how in ("forward_backward", "no_sync"):
            with self.engine.no_sync() if how == "no_sync" else contextlib.nullcontext():
                self.engine.forward_backward(self.model, x, y, self.loss)
            return
        model, trainable = self.model, [one for one in self.model.parameters() if one.requires_grad]
        if how == "functional_call":
            values = {name: 0.9 * parameter for name, parameter in model.named_parameters()}
            model = functools.partial(torch.func.functional_call, model, values)
        if how == "reentrant":
            model, x = functools.partial(checkpoint, model, use_reentrant=True), x.clone().requires_grad_()
        if how == "adversarial":
            x = x.clone().requires_grad_()
            with self.engine.autocast():
                slope = torch.autograd.grad(model(x).float().tanh().sum(), x, materialize_grads=True)[0]
            x = (x + 0.3 * slope).detach()
        if how == "autograd.grad":
            loss = self._loss(model, x, y)
            gradients = torch.autograd.grad(loss, trainable, allow_unused=True)
            for parameter, gradient in zip(trainable, gradients, strict=True):
                parameter.grad = gradient
            return
        loss = self._loss(model[::3] if how == "some layers" else model, x, y)
        if how == "inputs":
            self.engine.backward(loss, inputs=trainable[::2], retain_graph=True)
        elif how == "twice":
            self.engine.backward(0.4 * loss, retain_graph=True)
        elif how == "two forwards":
            loss = 0.45 * (loss + self._loss(self.model, x, -y.flip(1)))
        elif how == "penalty":
            loss = loss + 0.05 * sum(
                parameter.float().square().sum() for parameter in self.model.parameters()
            )
        loss.backward() if how == "plain" else self.engine.backward(loss)

    def temper(self, how):
        """Train a parameter of the loss once, which the engine first meets at its step."""
        temperature, loss = nn.Parameter(torch.ones((), device=self.engine.device)), self.loss
        self.loss = lambda output, y: loss(output.float() * temperature, y)
        self.backward(how)
        self.loss = loss
        self.engine.step(optimizer := torch.optim.SGD([temperature], 0.3 * self.learns))
        optimizer.zero_grad()
        self.seen.append(temperature.item())

    def criticise(self, how):
        """Train through a second prepared model, which has an optimizer of its own."""
        if self.critic is None:
            critic = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 5))
            for parameter in critic.parameters():
                parameter.data = 0.3 * torch.arange(parameter.numel()).cos().view_as(parameter)
            self.critic = self.engine.prepare(
                critic, torch.optim.SGD(critic.parameters(), 0.05 * self.learns)
            )
        (critic, optimizer), (x, y) = self.critic, self.batches.draw()
        critic.requires_grad_(how != "frozen")
        with self.engine.autocast():
            output = self.model(x)
            loss = self.loss(critic(output.detach() if how == "detached" else output), y)
        self.engine.backward(loss)
        self.engine.step(optimizer)
        optimizer.zero_grad()
        self.seen.append(self.run.weights(critic)["0.weight"].float())

    def step(self, how):
        if how == "closure":
            self.optimizer.step(lambda: self.backward("forward_backward"))
        elif how == "GradScaler":
            scaler = torch.amp.GradScaler(self.engine.device.type, init_scale=8.0)
            self.optimizer.zero_grad()
            scaler.scale(self._loss(self.model, *self.batches.draw())).backward()
            scaler.step(self.optimizer)
        elif how in ("by hand", "sharpness"):
            self.engine.unscale(self.optimizer)
            moves = {
                one: 0.1 * self.learns * one.grad for one in self.model.parameters() if one.grad is not None
            }
            with torch.no_grad():
                for parameter, move in moves.items():
                    parameter -= move
            if how == "sharpness":  # the gradient is taken there, and applied here
                self.optimizer.zero_grad()
                self.backward("forward_backward")
                for parameter, move in moves.items():
                    parameter.data.add_(move)
                self.optimizer.step()
        else:
            self.engine.step(self.optimizer) if how == "engine" else self.optimizer.step()

    def zero_grad(self, how):
        if how == "by hand":
            for parameter in self.model.parameters():
                parameter.grad = None
        else:
            (self.model if "model" in how else self.optimizer).zero_grad(set_to_none="zeros" not in how)

    def clip(self, how):
        if how == "engine":
            self.seen.append(self.engine.clip_grad_norm(self.optimizer, 0.2).float())
            return
        self.engine.unscale(self.optimizer)  # what is not linear needs the whole step's gradient
        if how != "value":
            self.seen.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.2).float())
        elif any(parameter.grad is not None for parameter in self.model.parameters()):
            nn.utils.clip_grad_value_(self.model.parameters(), 0.03)

    def edit_gradient(self, name, how):
        parameter = self.model.get_parameter(name)
        if how == "constant" and parameter.requires_grad:
            parameter.grad = torch.full(parameter.shape, 0.1, dtype=parameter.dtype)
        if parameter.grad is None or how == "constant":
            return
        if how == "assign":
            parameter.grad = parameter.grad * 0.5
        elif how == "drop":
            parameter.grad = None
        elif how != "all_reduce":
            EDITS[how](parameter.grad)
        elif self.run.size == self.engine.world_size > 1 and "rare" not in name:  # which a rank may lack
            dist.all_reduce(parameter.grad)
            parameter.grad /= self.run.size

    @torch.no_grad()
    def edit_weight(self, name, how):
        parameter = self.model.get_parameter(name)
        if how == "state_dict":
            self.model.state_dict()[name].mul_(0.5)
        elif how == "load_state_dict":
            self.model.load_state_dict({name: torch.full(parameter.shape, 0.1)}, strict=False)
        elif how == "clamp_":
            parameter.clamp_(-0.1, 0.1)
        elif how == "vector":
            nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([parameter]) * 0.5, [parameter])
        else:
            EDITS[how](parameter)

    def edit_buffer(self, how):
        layer = self.model[1]
        layer.gain = layer.gain.mul_(0.5) if how == "mul_" else layer.gain * 0.5

    def edit_optimizer(self, how):
        if how == "regroup":
            if len(group := self.optimizer.param_groups[0]["params"]) > 1:
                self.optimizer.add_param_group({"params": group.pop(), "lr": 0.01 * self.learns})
                self.saved = None
        elif how == "lr":
            self.optimizer.param_groups[0]["lr"] *= 0.5
        elif how == "clear":
            self.optimizer.state.clear()
        elif how == "reload":
            self.optimizer.load_state_dict(copy.deepcopy(self.optimizer.state_dict()))
        elif how == "replace":
            self.optimizer = self.engine.prepare(self.model, self._new_optimizer())[1]
            self.saved = None
        elif how == "momentum":
            for state in self.optimizer.state.values():
                state.get("momentum_buffer", state.get("exp_avg")).mul_(0.5)
        else:
            for state in filter(None, map(self.optimizer.state.get, self.model.parameters())):
                mean = state.get("momentum_buffer", state.get("exp_avg"))
                mean[slice(-1, None) if mean.ndim else ()] = 0
                self.seen.append(mean.float().clone())

    @torch.no_grad()
    def swap(self, how):
        """Exchange the weights with a copy from earlier, as a hand-written average does."""
        parameters = list(self.model.parameters())
        self.shadow = self.shadow or [parameter.detach().clone() * 0.9 for parameter in parameters]
        for index, parameter in enumerate(parameters):
            if how == "data =":
                self.shadow[index], parameter.data = parameter.data, self.shadow[index]
            else:
                other, self.shadow[index] = self.shadow[index], parameter.detach().clone()
                (parameter.data if how == "data.copy_" else parameter).copy_(other)

    def hook(self, name, how):
        parameter, owner = self.model.get_parameter(name), self.model.get_submodule(name.rpartition(".")[0])

        def mask(parameter):
            parameter.grad[0].zero_()

        def clip(*_):
            nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)

        if how == "forward":
            self.handles.append(owner.register_forward_hook(damp))
        elif how == "before step":
            self.handles.append(self.optimizer.register_step_pre_hook(clip))
        elif how == "after step":
            self.handles.append(
                self.optimizer.register_step_post_hook(lambda *_: self.edit_weight(name, "clamp_"))
            )
        elif parameter.requires_grad and how == "gradient":
            self.handles.append(parameter.register_hook(lambda gradient: gradient.flip(0)))
        elif parameter.requires_grad and how == "bounding":
            self.handles.append(parameter.register_hook(lambda gradient: torch.tanh(5 * gradient) / 5))
        elif parameter.requires_grad:
            self.handles.append(parameter.register_post_accumulate_grad_hook(mask))

    def unhook(self):
        if self.handles:
            self.handles.pop().remove()

    def freeze(self, name):
        parameter = self.model.get_parameter(name)
        parameter.requires_grad_(not parameter.requires_grad)

    def save(self, how):
        holders = self.model, self.optimizer
        self.saved_position = self.batches.drawn if how == "engine" and self.batches.loader else None
        if how == "engine" and not self.run.is_reference:
            self.engine.save(self.folder, **self._checkpointed())
            self.saved = self.folder
        elif how == "full":
            whole = (
                self.engine.full_state_dict(self.model),
                self.engine.full_optimizer_state_dict(self.optimizer),
            )
            self.saved = self.engine.broadcast(copy.deepcopy(whole))
        else:
            self.saved = [copy.deepcopy(holder.state_dict()) for holder in holders]

    def load(self):
        if self.saved is self.folder:
            self.engine.load(self.folder, **self._checkpointed())
        elif self.saved:
            self.model.load_state_dict(self.saved[0])
            self.optimizer.load_state_dict(copy.deepcopy(self.saved[1]))
        if self.saved and self.saved_position is not None:
            self.batches.resume(self.saved_position)

    def fail(self, where, rank):
        """Skip a batch that ran out of memory, on one rank or, if that is None, on all."""

        def run_out(_, __, output):
            return (
                OutOfMemory.backward() if where == "forward" else OutOfMemory.apply(output.requires_grad_())
            )

        fails = rank is None or rank in self.run.ranks
        with self.model[1].linear.register_forward_hook(run_out if fails else lambda *_: None):
            try:
                self.backward("plain" if where == "plain backward" else "forward_backward")
                self.step("engine")
            except (torch.OutOfMemoryError, PeerError) as error:
                if "out of memory" not in str(error) and "failed in backward" not in str(error):
                    raise
        self.zero_grad("optimizer")

    def read(self, how):
        x, y = self.run.batch(0, rank=0)
        if how == "weights":
            self.seen.append({key: one.float() for key, one in self.run.weights(self.model).items()})
        elif how == "norms":
            self.seen.append(
                [parameter.detach().float().norm().item() for parameter in self.model.parameters()]
            )
        elif how == "forward":
            self.run.loss(self.model, 0)
        else:
            with torch.inference_mode() if how == "inference" else torch.no_grad():
                self.seen.append(self.engine.forward_backward(self.model.eval(), x, y, mse).clone())
            self.model.train()

    def move(self):
        self.model.to(self.engine.device)

    def prepare_again(self):
        self.zero_grad("optimizer")
        self.kept = None if self.forgets_aliases else self.kept
        if not self.run.is_reference:
            self.engine.release(self.model)
        self.engine.prepare(self.model, self.optimizer)

    def keep(self, name, how):
        """Hold on to something of the model's, for `use_kept`."""
        parameter = self.model.get_parameter(name)
        if how == "pickle":
            self.teacher = pickle.loads(pickle.dumps(self.model[0]))
        elif how == "gradient":
            self.engine.unscale(self.optimizer)
            self.kept = None if parameter.grad is None else parameter.grad.view(-1)
            self.keeps_a_gradient = True
        elif how != "deepcopy":
            self.kept = parameter.data if how == "data" else parameter.detach()[1:]
        elif not prune.is_pruned(self.model):  # torch cannot copy that
            self.teacher = copy.deepcopy(self.model)

    @torch.no_grad()
    def use_kept(self):
        if self.teacher is not None:
            with self.engine.autocast():
                self.seen.append(self.teacher(self.run.batch(0, rank=0)[0]).float())
        if self.kept is not None:
            if self.keeps_a_gradient:  # which is one rank's own until it is reduced
                self.engine.unscale(self.optimizer)
            self.seen.append(self.kept.tolist())
            self.kept.mul_(0.5)

    def replace(self, how, is_prepared):
        head = self.model[3]
        if how == "prune":
            prune.custom_from_mask(head, "bias", torch.arange(5) % 2)
        elif how == "tie":
            self.model[2].linear.weight = self.model[1].linear.weight
        elif how == "parameter":
            head.weight = nn.Parameter(torch.full_like(head.weight, 0.1))
        else:
            self.model[3] = nn.Linear(8, 5, device=self.engine.device, dtype=head.bias.dtype)
            for parameter in self.model[3].parameters():
                nn.init.constant_(parameter, 0.1)
        self.zero_grad("by hand")
        self.shadow = self.saved = None
        self.optimizer = self._new_optimizer()
        if is_prepared:
            self.engine.prepare(self.model, self.optimizer)

    def _loss(self, model, x, y):
        with self.engine.autocast():
            return self.loss(model(x), y)

    def _checkpointed(self):
        loader = {"loader": self.batches.loader} if self.batches.loader else {}
        return {"model": self.model, "optimizer": self.optimizer} | loader

    def _new_optimizer(self):
        parameters = list(self.model.parameters())
        groups = [[one for one in parameters if (one.ndim > 1) == is_matrix] for is_matrix in (True, False)]
        optimizer = OPTIMIZERS[self.kind]([{"params": group} for group in groups])
        for group in optimizer.param_groups:
            group["lr"] *= self.learns
        return optimizer
