import threading

import torch
from torch.utils.checkpoint import checkpoint

from shardwise.engines.compat.passes import observing_passes


def test_each_pass_of_this_thread_that_adds_to_gradients_is_seen():
    before, seen, x = torch.autograd.Variable._execution_engine, [], torch.ones(1, requires_grad=True)
    with observing_passes(lambda roots, inputs: seen.append((roots[0].grad_fn.name(), len(inputs)))):
        checkpoint(torch.sin, x, use_reentrant=True).cos().backward()
        x.exp().backward(inputs=[x])
        torch.autograd.grad(x.tan(), x)
        (other := threading.Thread(target=x.tanh().backward)).start()
        other.join()
    assert seen == [("CosBackward0", 0), ("SinBackward0", 0), ("ExpBackward0", 1)]
    assert torch.autograd.Variable._execution_engine is before
