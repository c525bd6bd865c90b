"""A stand-in for a GPU. Its tensors are on torch's meta device and keep real values, so whole jobs
run on it. Like CUDA, it refuses to mix with CPU tensors or to turn into NumPy arrays."""

import contextlib
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kolmoverify import arguments, memory

META, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_)


class Remote(torch.Tensor):
    reads = 0
    """How often the host has waited for a value."""

    @staticmethod
    def __new__(cls, values):
        layout = (values.shape, values.stride(), values.storage_offset())
        remote = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=META)
        remote.held = values
        return remote

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"Remote({self.held})"

    def __format__(self, specification):
        return format(self.cpu(), specification)

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy) if isinstance(self, torch.nn.Parameter) else copy

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a device tensor to numpy")
        return self.cpu().numpy(force=True)


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    remote = any(isinstance(tensor, Remote) for tensor in tensors)
    target = kwargs.get("device") or (META if remote else CPU)
    if not remote and target != META:
        return func(*args, **kwargs)
    crosses = func.overloadpacket is aten.copy_
    local = [tensor for tensor in tensors if not isinstance(tensor, Remote)]
    if func.overloadpacket in INDEXING and isinstance(args[0], Remote):
        local = [tensor for tensor in local if tensor.is_floating_point()]
    writes_local = func._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].is_cpu
    # Only pointwise arithmetic takes a zero-dimensional tensor from the host.
    takes_numbers = torch.Tag.pointwise in func.tags and func.overloadpacket is not aten.clamp
    takes_numbers |= func.overloadpacket in (
        *INDEXING,
        aten.fill_,
        aten.masked_fill,
        aten.masked_fill_,
    )
    is_mixed = any(tensor.ndim or not takes_numbers for tensor in local)
    if remote and not crosses and (writes_local or is_mixed):
        raise RuntimeError(f"{func} expected all tensors to be on the same device")
    values, options = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
    result = func(*values, **options | ({"device": CPU} if "device" in options else {}))
    Remote.reads += target != META or not isinstance(result, torch.Tensor | tuple | list | None)
    if func._schema.is_mutable and result is values[0]:
        return args[0]
    return tree_map_only(torch.Tensor, Remote, result) if target == META else result


class _Factories(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class _Literals(TorchFunctionMode):
    """Tensors that are made from Python data bypass the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.Tensor.new_tensor and isinstance(args[0], Remote):
            return args[0].held.new_tensor(*args[1:], **kwargs).to(META)
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META:
            return func(*args, **kwargs | {"device": None}).to(META)
        if (
            func is torch.Tensor.__setitem__
            and args[0].is_meta
            and isinstance(args[2], int | float)
        ):
            return func(*args[:2], args[0].new_full((), args[2]))
        if func is torch.Tensor.__getitem__ and args[0].is_meta and isinstance(args[1], list):
            return func(args[0], torch.tensor(args[1]))
        return func(*args, **kwargs)


@contextlib.contextmanager
def pretend_gpu(monkeypatch):
    real = arguments.device
    monkeypatch.setattr(arguments, "device", lambda name: META if name == META else real(name))
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**30)
    adam = sys.modules[torch.optim.Adam.__module__]
    monkeypatch.setattr(adam, "_device_dtype_check_for_fused", lambda *given: None)
    with _Literals(), _Factories():
        yield META
