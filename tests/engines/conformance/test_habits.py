"""What the reference scripts of nanoGPT, timm, diffusers and torchvision do to models and gradients."""

import collections
import contextlib
import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler, swa_utils

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Block, Net, mse, sgd

WORDS = 11


class Language(nn.Module):
    """It returns its own loss, and its head is its embedding."""

    def __init__(self):
        super().__init__()
        self.body = nn.ModuleDict(
            {"words": nn.Embedding(WORDS, 13), "blocks": nn.ModuleList([Block(), Block()])},
        )
        self.head = nn.Linear(13, WORDS, bias=False)
        self.body.words.weight = self.head.weight

    def forward(self, tokens, targets=None):
        x = self.body.words(tokens)
        for block in self.body.blocks:
            x = block(x)
        if targets is None:
            return self.head(x[:, [-1]]), None
        logits = self.head(x)
        return logits, nn.functional.cross_entropy(logits.view(-1, WORDS), targets.view(-1))


def text(run, seed, rank=None):
    tokens = (run.rows(seed, 6, rank=rank).abs() * 100).long() % WORDS
    return tokens[:, :-1], tokens[:, 1:].contiguous()


def test_torchs_scaler_unscales_clips_and_skips_around_accumulated_microbatches(cluster):
    def script(run):
        model = Language()
        groups = [
            {
                "params": [one for one in model.parameters() if (one.dim() > 1) == decays],
                "weight_decay": 0.1 * decays,
            }
            for decays in (True, False)
        ]
        model, optimizer = run.engine.prepare(model, torch.optim.AdamW(groups, eps=0.01, fused=True))
        scaler = torch.amp.GradScaler(run.engine.device.type, init_scale=64.0, growth_interval=2)
        for step in range(4):
            for group in optimizer.param_groups:
                group["lr"] = 0.01 * (step + 1)
            for part in range(2):
                model.require_backward_grad_sync = part == 1  # only torch's DDP looks at it
                overflow = torch.inf if step == 1 and run.size - 1 in run.ranks else 1
                scaler.scale(model(*text(run, 2 * step + part))[1] / 2 * overflow).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad(set_to_none=True)
        return run.weights(model), scaler.get_scale(), sum(one.numel() for one in model.parameters())

    assert cluster.assert_parity(script, 1e-5)[1] == 64


def test_rank_zero_alone_evaluates_and_writes_the_weights(several):
    def script(run):
        model, optimizer = run.prepared(Language())
        seen = []
        for step in range(3):
            if run.engine.rank == 0:
                with torch.no_grad():
                    seen.append(model.eval()(text(run, 9, rank=0)[0])[0])
                torch.save(model.train().state_dict(), file := io.BytesIO())
                seen.append(torch.load(io.BytesIO(file.getvalue())))
            run.engine.backward(model(*text(run, step))[1])
            run.step(optimizer)
        return run.engine.broadcast(seen), run.weights(model)

    if several.name == "fsdp":
        assert all("All ranks must" in message for message in several.errors(script, ShardwiseError))
    else:
        several.assert_parity(script)


def test_an_average_made_before_prepare_follows_the_state_dict_or_the_parameters(cluster):
    def script(run):
        torch.manual_seed(0)
        model = Net().to(run.engine.device)
        first, second = copy.deepcopy(model), copy.deepcopy(model)
        third = swa_utils.AveragedModel(
            model, avg_fn=lambda old, new, _: 0.7 * old + 0.3 * new, use_buffers=True
        )
        model, optimizer = run.prepared(model)
        for seed in range(3):
            run.train(model, optimizer, [seed])
            with torch.no_grad():
                for old, new in zip(first.state_dict().values(), model.state_dict().values(), strict=True):
                    old.copy_(0.7 * old + 0.3 * new.to(device=old.device))
                torch._foreach_lerp_(list(second.parameters()), list(model.parameters()), weight=0.3)
            third.update_parameters(model)
        return [average.state_dict() for average in (first, second, third)]

    cluster.assert_parity(script)


def test_an_average_copied_from_the_prepared_model_is_independent_of_it(cluster):
    def script(run):
        model, optimizer = run.prepared()
        average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.7))
        for seed in range(3):
            run.train(model, optimizer, [seed])
            average.update_parameters(model)
        with torch.inference_mode():
            return average(run.batch(9, rank=0)[0]), run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.parametrize("foreach", [False, True])
def test_shadow_weights_are_stored_copied_in_for_validation_and_restored(cluster, foreach):
    def write(parameters, values):
        if foreach:
            return torch._foreach_copy_([one.data for one in parameters], [one.data for one in values])
        for parameter, value in zip(parameters, values, strict=True):
            parameter.data.copy_(value.to(parameter.device).data)

    def script(run):
        model, optimizer = run.prepared()
        parameters, outputs = list(model.parameters()), []
        shadows = [one.clone().detach() for one in parameters]
        for seed in range(2):
            run.train(model, optimizer, [seed])
            with torch.no_grad():
                torch._foreach_sub_(shadows, torch._foreach_sub(shadows, parameters), alpha=0.4)
            stored = [one.detach().cpu().clone() for one in parameters]
            write(parameters, shadows)
            with torch.no_grad():
                outputs.append(model(run.batch(9, rank=0)[0]))
            write(parameters, stored)
        return outputs, run.train(model, optimizer, [2])

    cluster.assert_parity(script)


def test_a_prepared_teacher_follows_a_prepared_student(cluster):
    def script(run):
        (student, optimizer), teacher = run.prepared(), run.engine.prepare(Net().requires_grad_(False))
        teacher.load_state_dict(student.state_dict())
        for seed in range(2):
            x, y = run.batch(seed)
            run.engine.backward(mse(student(x), y + teacher(x)))
            run.step(optimizer)
            for old, new in zip(teacher.parameters(), student.parameters(), strict=True):
                old.detach().mul_(0.6).add_(new.detach(), alpha=0.4)
        return run.weights(student), run.weights(teacher)

    cluster.assert_parity(script)


def test_each_row_of_a_gradient_is_clipped_by_its_weights_norm(cluster):
    def row_norms(tensor):
        return tensor.norm(dim=1, keepdim=True) if tensor.ndim > 1 else tensor.norm()

    def script(run):
        model, optimizer = run.prepared()
        for seed in range(2):
            run.backward(model, seed)
            for parameter in list(model.parameters())[:-2]:
                gradient, limit = (
                    parameter.grad.detach(),
                    0.02 * row_norms(parameter.detach()).clamp_(min=1e-3),
                )
                parameter.grad.detach().copy_(
                    gradient * (limit / row_norms(gradient).clamp(min=1e-6)).clamp(max=1)
                )
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


class Lookahead(torch.optim.Optimizer):
    """It shares another optimizer's groups, and never calls its base class's constructor."""

    elementwise = True

    def __init__(self, inner):
        self.inner, self.param_groups, self.defaults = inner, inner.param_groups, inner.defaults
        self.state, self.steps = collections.defaultdict(dict), 0
        self._optimizer_step_pre_hooks, self._optimizer_step_post_hooks = {}, {}

    @torch.no_grad()
    def step(self, closure=None):
        self.inner.step(closure)
        self.steps += 1
        if self.steps % 2 == 0:
            self.pull_back()

    def pull_back(self):
        for fast in self.param_groups[0]["params"]:
            slow = self.state[fast].setdefault("slow", fast.data.clone())
            fast.data.copy_(slow.lerp_(fast.data, 0.5))


@pytest.mark.parametrize("prepared", ["inner", "outer"])
def test_an_optimizer_wraps_another(cluster, prepared):
    def script(run):
        model = Net()
        optimizer = Lookahead(sgd(model.parameters()))
        run.engine.prepare(model, optimizer if prepared == "outer" else optimizer.inner)
        for seed in range(5):
            run.backward(model, seed)
            optimizer.step()
            optimizer.zero_grad()
        optimizer.pull_back()  # at the end of an epoch, outside any step
        return run.weights(model)

    if prepared == "outer" and cluster.name != "ddp":
        assert all("Lookahead" in message for message in cluster.errors(script))
    else:
        cluster.assert_parity(script)


def test_batch_norm_statistics_are_averaged_over_the_ranks_by_hand(cluster):
    def script(run):
        model = nn.Sequential(nn.Conv2d(3, 5, 2), nn.BatchNorm2d(5), nn.Flatten(), nn.Linear(20, 5))
        model, optimizer = run.prepared(model.to(memory_format=torch.channels_last))
        for seed in range(3):
            images = run.rows(seed, 3, 3, 3).contiguous(memory_format=torch.channels_last)
            run.engine.backward(mse(model(images), run.rows(9, 5)))
            run.step(optimizer)
            for name, buffer in () if run.is_reference else model.named_buffers():
                if "running" in name:
                    dist.all_reduce(buffer)
                    buffer /= run.size
        return run.weights(model)

    cluster.assert_parity(script, 1e-5, sync_bn=True)


def test_a_model_whose_batch_norm_was_converted_by_torch_trains(cluster):
    def script(run):
        model = nn.Sequential(nn.Linear(7, 5), nn.BatchNorm1d(5))
        return run.train(
            *run.prepared(model if run.is_reference else nn.SyncBatchNorm.convert_sync_batchnorm(model))
        )

    cluster.assert_parity(script, 1e-5)


def test_only_one_row_of_an_embedding_is_allowed_to_learn(cluster):
    def script(run):
        model = Language().requires_grad_(False)
        table = model.body.words.requires_grad_()
        model, optimizer = run.engine.prepare(model, sgd(table.parameters()))
        table.weight.data[-1] = table.weight.data[3].clone()
        original, others = (
            table.weight.data.clone(),
            torch.arange(WORDS, device=run.engine.device) != WORDS - 1,
        )
        for seed in range(3):
            run.engine.backward(model(*text(run, seed))[1])
            gradient = table.weight.grad
            gradient.data[others, :] = gradient.data[others, :].fill_(0)
            run.step(optimizer)
            with torch.no_grad():
                table.weight[others] = original[others]
        return run.weights(model), table.weight[-1:].detach().cpu()

    cluster.assert_parity(script)


def test_one_optimizer_spans_two_models_behind_a_frozen_one_that_is_not_prepared(cluster):
    def script(run):
        first, second = Net(), nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 5))
        torch.manual_seed(5)
        frozen = nn.Linear(7, 7).requires_grad_(False).to(run.engine.device)
        optimizer = sgd(itertools.chain(first.parameters(), second.parameters()))
        run.engine.prepare(first)
        run.engine.prepare(second, optimizer)
        for seed in range(2):
            x, y = run.batch(seed)
            run.engine.backward(mse(second(first(frozen(x).to(next(first.parameters()).dtype))), y))
            nn.utils.clip_grad_norm_(itertools.chain(first.parameters(), second.parameters()), 0.1)
            run.step(optimizer)
        return run.weights(first), run.weights(second)

    cluster.assert_parity(script)


def test_a_warm_up_and_a_resume_by_state_dicts_after_prepare(cluster):
    def start(run):
        model, optimizer = run.prepared()
        phases = [
            lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2),
            lr_scheduler.CosineAnnealingLR(optimizer, 4),
        ]
        return model, optimizer, lr_scheduler.SequentialLR(optimizer, phases, [2])

    def train(run, model, optimizer, scheduler):
        for seed in range(3):
            loss = run.loss(model, seed)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()

    def script(run):
        train(run, *(old := start(run)))
        states = (
            run.engine.full_state_dict(old[0]),
            run.engine.full_optimizer_state_dict(old[1]),
            old[2].state_dict(),
        )
        torch.save(run.engine.broadcast(states), file := io.BytesIO())
        for holder, state in zip(new := start(run), torch.load(io.BytesIO(file.getvalue())), strict=True):
            holder.load_state_dict(state)
        train(run, *new)
        return run.weights(new[0])

    cluster.assert_parity(script)


def test_weights_are_drawn_again_and_layers_thawed_through_apply(cluster):
    def reset(module):
        if isinstance(module, nn.Linear):
            nn.init.trunc_normal_(module.weight, std=0.2)
            module.bias.data.zero_()

    def script(run):
        model, optimizer = run.prepared()
        torch.manual_seed(3)
        model.apply(reset).blocks.requires_grad_(False)
        run.train(model, optimizer, [0])
        return run.train(model.apply(lambda module: module.requires_grad_()), optimizer, [1, 2])

    cluster.assert_parity(script)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_backward_keeps_its_graph_for_an_optimizer_of_second_order(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(2):
            with run.engine.no_sync() if seed else contextlib.nullcontext():
                run.engine.backward(run.loss(model, seed), create_graph=True)
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("scripted", ["a layer", "an activation", "all"])
def test_a_scripted_module_trains(cluster, scripted):
    def script(run):
        model = nn.Sequential(nn.Linear(7, 8), nn.Tanh(), nn.Linear(8, 5))
        if scripted == "all":
            model = torch.jit.script(model)
        else:
            model[at] = torch.jit.script(model[at := 1 if scripted == "an activation" else 2])
        return run.train(*run.prepared(model))

    cluster.assert_parity(script)
