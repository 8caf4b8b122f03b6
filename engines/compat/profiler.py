"""Whether `torch.profiler` listens, since naming a range costs microseconds even if it does not."""

from collections.abc import Callable

import torch

#: In this thread. Autograd's threads inherit the answer from the one that calls backward.
is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled
