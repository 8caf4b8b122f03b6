"""What keeps the timing of a step cheap."""

from collections.abc import Callable

import torch

#: Inside, no function mode or subclass sees what a hook asks of a tensor.
unobserved = torch._C.DisableTorchFunction
#: Whether `torch.profiler` listens, since naming a range costs microseconds even if it does not. Autograd's threads
#: inherit the answer from the one that calls backward.
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled
