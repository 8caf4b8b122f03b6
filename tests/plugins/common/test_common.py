"""What all hosts share, on real ranks and without a host."""

import copy
import pickle
import types

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.engines import create_engine
from shardwise.engines.errors import CheckpointError, ShardwiseError
from shardwise.plugins.common import memory
from shardwise.plugins.common.agreement import any_rank, first_known, on_rank_zero
from shardwise.plugins.common.files import write_file, write_whole
from shardwise.plugins.common.logged import Logged, combine
from shardwise.plugins.common.overrides import Overrides
from shardwise.plugins.common.state import whole_state_dict


def under(pool, name, script, **options):
    def run():
        with create_engine(name, timeout=60, **options) as engine:
            return script(engine)

    return pool.run(run)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


def test_flags_values_and_errors_of_one_rank_reach_all(ranks):
    def script(engine):
        with pytest.raises(CheckpointError if engine.rank else KeyError, match="planted"):
            on_rank_zero(engine, lambda: {}["planted"], label="looking", kind=CheckpointError)
        return (
            any_rank(engine, engine.rank == 2, False, True, label="flags"),
            first_known(engine, engine.rank or None, label="values"),
            on_rank_zero(engine, lambda: engine.rank + 7, label="working"),
        )

    assert under(ranks(3), "ddp", script) == [([True, False, True], 1, 7)] * 3


REDUCTIONS = {"a": "mean", "b": "mean", "c": "sum", "d": "min", "e": "max"}
one_rank = st.dictionaries(
    st.sampled_from(list(REDUCTIONS)), st.tuples(st.integers(-9, 9), st.integers(0, 3), st.booleans())
)


@settings(max_examples=3)
@given(st.lists(st.tuples(one_rank, one_rank, one_rank), min_size=25, max_size=25))
def test_values_are_combined_by_name(ranks, cases):
    everywhere = [dict.fromkeys(REDUCTIONS, (rank - 1, rank, True)) for rank in range(3)]

    def script(engine):
        def logged(name, value, weight, is_tensor):
            return Logged(torch.tensor(value) if is_tensor else value, weight, REDUCTIONS[name])

        own = [{name: logged(name, *term) for name, term in case[engine.rank].items()} for case in cases]
        return [{k: float(v) for k, v in combine(engine, one, label="logging").items()} for one in own]

    cases, expected = [everywhere, *cases], []
    for case in cases:
        expected.append({})
        for name in {name for logged in case for name in logged}:
            terms = [logged[name][:2] for logged in case if name in logged]
            terms = [term for term in terms if term[1]] or [(value, 1) for value, _ in terms]
            mean = sum(value * weight for value, weight in terms) / sum(weight for _, weight in terms)
            plain = {"mean": lambda _, mean=mean: mean, "sum": sum, "min": min, "max": max}[REDUCTIONS[name]]
            expected[-1][name] = float(plain(value for value, _ in terms))
    torch.testing.assert_close(under(ranks(3), "ddp", script), [expected] * 3, atol=1e-6, rtol=0)


def test_one_name_with_two_reductions_is_refused(ranks):
    def script(engine):
        with pytest.raises(ShardwiseError, match="'loss' with different reductions"):
            combine(engine, {"loss": Logged(1.0, 1, ["sum", "max"][engine.rank])}, label="logging")

    under(ranks(2), "ddp", script)


STATE_DICTS = {
    "stock": None,
    "no arguments": lambda model: {k: v for k, v in nn.Module.state_dict(model).items() if k[0] != "0"},
    "read-only": lambda model: types.MappingProxyType(dict(model.named_parameters())),
    "renamed data": lambda model: {"nested": {n.upper(): p.data for n, p in model.named_parameters()}},
}


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp", "pipeline"])
def test_any_state_dict_is_made_whole(ranks, name):
    def model_with(method):
        model = network()
        model.__class__ = type("Own", (nn.Sequential,), {"state_dict": method} if method else {})
        return model

    def script(engine):
        models = [model_with(method) for method in STATE_DICTS.values()]
        return [whole_state_dict(engine, engine.prepare(model)) for model in models]

    expected = [dict(model_with(method).state_dict()) for method in STATE_DICTS.values()]
    first, second = under(ranks(2), name, script)
    torch.testing.assert_close(first, expected, atol=0, rtol=0)
    assert second == [{}] * len(expected)


def test_failed_write_keeps_the_old_file_and_fails_on_all_ranks(ranks, tmp_path):
    def half(draft):
        draft.write_bytes(b"half")
        raise OSError("No space left on device")

    def script(engine):
        write_whole(engine, engine.rank + 5, path := tmp_path / "new/file.pth")
        with pytest.raises(CheckpointError if engine.rank else OSError, match="No space left"):
            write_file(engine, path, half)
        return torch.load(path), [one.name for one in path.parent.iterdir()]

    assert under(ranks(2), "ddp", script) == [(5, ["file.pth"])] * 2


def test_shortage_counts_whole_weights_and_state_for_each_rank_of_the_node(ranks):
    def script(engine):
        model = nn.Sequential(nn.Linear(100, 100, bias=False))
        model, optimizer = engine.prepare(model, torch.optim.Adam(model.parameters()))
        engine.backward(model(torch.ones(100)).sum())
        optimizer.step()
        found = [memory.shortage(engine, [model], [optimizer])]
        for free in (400_000, 399_000):  # two ranks, each with 40 kB of weights and twice 80 kB of moments
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(memory, "free_bytes", lambda free=free: free + 10**6 * (1 - engine.rank))
                found.append(memory.shortage(engine, [model], [optimizer]))
        return found

    for plenty, enough, short in under(ranks(2), "fsdp", script):
        assert (plenty, enough) == (None, None)
        assert "would take 400 kB" in short


def test_a_control_groups_limit_bounds_the_free_memory(tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text("5000\n")
    (tmp_path / "memory.stat").write_text("anon 1000\nfile 3000\n")
    monkeypatch.setattr(memory, "_control_groups", lambda: [tmp_path / "job", tmp_path])
    assert memory.free_bytes() == 4000


class Counter:
    count = 0

    def add(self):
        self.count += 1


def test_overrides_are_undone_and_do_not_follow_a_copy():
    counter, shared = Counter(), Counter()
    with Overrides() as overrides:
        overrides.around(counter, "add", lambda add: [add(), add()])
        overrides.share_among_copies(shared)
        copies = [copy.deepcopy(counter), pickle.loads(pickle.dumps(counter))]
        for one in (counter, *copies):
            one.add()
        assert copy.deepcopy([shared])[0] is shared
    assert [one.count for one in (counter, *copies)] == [2, 1, 1]
    assert (vars(counter), vars(shared)) == ({"count": 2}, {})
