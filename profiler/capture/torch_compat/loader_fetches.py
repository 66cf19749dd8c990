"""Notice the first fetch from a DataLoader in a script that we cannot change. Only `profiler run` does this.

No release has a hook for a fetch, so we wrap the private base class of the loader's iterators.
"""

from collections.abc import Callable

from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler.capture.torch_compat.outermost_call import Depth, around_outermost
from profiler.capture.torch_compat.patch import Undo, patch


def watch_loaders(before_fetch: Callable[[], None]) -> Undo:
    fetch = around_outermost(_BaseDataLoaderIter.__next__, Depth(), before_fetch, lambda _: None)
    return patch(_BaseDataLoaderIter, "__next__", fetch)
