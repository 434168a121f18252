"""A simulated accelerator, "sim". With this folder on PYTHONPATH, `import torch` loads it as it would a real backend.

Its tensors compute on the CPU, but it has what a real one has: its own random generator, a queue, no float64, no
operator across two devices, and a memory limit. It proves placement, and nothing about kernels or speed.

    SIM_LIKE     cuda (default) or mps: which functions `torch.sim` has, and what running out of memory raises
    SIM_MEMORY   in bytes
    SIM_FAULTS   a file that gets a line for each refused operator, as the caller may swallow the error
"""

import os
import weakref
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten
MAY_MIX_DEVICES = {aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_, aten._to_copy}
FACTORIES = [aten.empty.memory_format, aten.empty_strided.default, aten.eye.m_out]
FACTORIES += [aten.arange.default, aten.arange.start, aten.arange.start_step]
UNDER_AUTOCAST = ["linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "scaled_dot_product_attention"]
HostGenerator = torch.Generator


class Backend(_DummyBackendModule):
    """`torch.sim`. The functions that only CUDA or only MPS has are set by `behave_like`."""

    def __init__(self):
        self.generator = HostGenerator().manual_seed(0)
        self.launched = self.done = 0  # operators. They count as done only once the host has waited for them.
        self.allocated = self.peak = 0
        self.limit = int(os.environ.get("SIM_MEMORY", 8 << 30))
        self.has_bf16 = False  # as on a T4
        self.faults, self._late_errors = [], []
        self._storages, self._own_functions = weakref.WeakSet(), {}
        self.behave_like(os.environ.get("SIM_LIKE", "cuda"))

    def behave_like(self, kind):
        like_cuda = {
            "synchronize": lambda device=None: self.drain(),
            "set_device": lambda device: None,
            "get_device_name": lambda device=None: "Simulated accelerator",
            "is_bf16_supported": lambda including_emulation=True: self.has_bf16 or including_emulation,
            "mem_get_info": lambda device=None: (self.limit - self.allocated, self.limit),
            "memory_allocated": lambda device=None: self.allocated,
            "memory_reserved": lambda device=None: self.allocated,
            "max_memory_allocated": lambda device=None: self.peak,
            "reset_peak_memory_stats": lambda device=None: setattr(self, "peak", self.allocated),
        }
        like_mps = {
            "synchronize": self.drain,
            "current_allocated_memory": lambda: self.allocated,
            "driver_allocated_memory": lambda: self.allocated,
            "recommended_max_memory": lambda: self.limit,
        }
        for name in self._own_functions:
            delattr(self, name)
        self.kind, self._own_functions = kind, {"cuda": like_cuda, "mps": like_mps}[kind]
        vars(self).update(self._own_functions)

    def drain(self):
        self.done = self.launched

    def allocate(self, storage):
        if storage in self._storages:
            return
        if self.allocated + storage.nbytes() > self.limit:
            like_mps = RuntimeError("MPS backend out of memory (MPS allocated: all of it)")
            self.fail(like_mps if self.kind == "mps" else torch.OutOfMemoryError("Tried to allocate too much"))
        self._storages.add(storage)
        self._count(storage.nbytes())
        weakref.finalize(storage, self._count, -storage.nbytes())

    def _count(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)

    def refuse(self, error):
        self.faults.append(str(error))
        if path := os.environ.get("SIM_FAULTS"):
            with open(path, "a", encoding="utf-8") as file:
                print(error, file=file)
        self.fail(error)

    def fail(self, error):
        """An error inside a backward pass would abort a backend that is written in Python, so it waits for the end."""
        if torch._C._current_graph_task_id() == -1:
            raise error
        self._late_errors.append(error)

    def run_backward(self, run, *args, **kwargs):
        with torch.autograd.set_multithreading_enabled(False):
            gradients = run(*args, **kwargs)
        if self._late_errors and torch._C._current_graph_task_id() == -1:
            del self._late_errors[1:]
            raise self._late_errors.pop()
        return gradients

    @contextmanager
    def drawing(self):
        """The CPU's kernels draw from the CPU's generator, so ours stands in for it meanwhile."""
        of_host = torch.get_rng_state()
        torch.set_rng_state(self.generator.get_state())
        try:
            yield
        finally:
            self.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(of_host)

    def get_rng_state(self, device=None):
        return self.generator.get_state()

    def set_rng_state(self, state, device=None):
        self.generator.set_state(state)

    def manual_seed_all(self, seed):
        self.generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def empty_cache(self):
        pass

    def device(self, device):
        return nullcontext()


backend = Backend()


class OnDevice(torch.Tensor):
    """A tensor on "sim", whose values are in `host`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype in (torch.float64, torch.complex128):
            backend.refuse(TypeError("The simulated device has no float64"))
        backend.allocate(host.untyped_storage())
        layout = (host.shape, host.stride(), host.storage_offset())
        made = cls._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device="sim:0")
        made.host = host
        return made

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, *args, **kwargs or {})

    # What torch does not send through the dispatcher.

    def __repr__(self):
        return f"OnDevice({self.host})"

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        vars(copy).update(vars(self) | {"host": copy.host})
        return copy

    @property
    def data(self):
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host


def on_host(value):
    if isinstance(value, torch.device) and value.type == "sim":
        return torch.device("cpu")
    return value.host if isinstance(value, OnDevice) else value


def run(operator, /, *args, **kwargs):
    given = [value for value in tree_leaves((args, kwargs)) if isinstance(value, torch.Tensor)]
    kinds = {isinstance(value, OnDevice) for value in given if value.ndim or isinstance(value, OnDevice)}
    if len(kinds) > 1 and operator.overloadpacket not in MAY_MIX_DEVICES:
        backend.refuse(RuntimeError(f"Expected all tensors to be on the same device in {operator}"))
    if operator.overloadpacket is aten.index and not isinstance(args[0], OnDevice):
        backend.refuse(RuntimeError("A tensor on the CPU cannot take an index from the device"))

    if operator is aten.histc.default and not args[0].is_floating_point():  # only a GPU counts integers
        return args[0].float().histc(*args[1:], **kwargs).to(args[0].dtype)

    if operator is aten._conj.default:  # a lazy conjugate would be lost inside the wrapper
        operator = aten.conj_physical.default

    backend.launched += 1
    draws = torch.Tag.nondeterministic_seeded in operator.tags
    with backend.drawing() if draws else nullcontext(), torch._C._DisableAutocast():
        result = operator(*tree_map(on_host, args), **tree_map(on_host, kwargs))

    leaves_the_device = torch.device(kwargs.get("device") or "sim").type != "sim"
    if leaves_the_device or operator is aten._local_scalar_dense.default:
        backend.drain()
        return result
    written = {id(on_host(value)): value for value in given} if operator._schema.is_mutable else {}
    return tree_map_only(torch.Tensor, partial(wrapped, written), result)


def wrapped(written, host):
    if id(host) not in written:
        return OnDevice(host)
    tensor = written[id(host)]
    if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):  # as by `t_` or `resize_`
        reshaped = OnDevice(host)
        with torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(tensor, reshaped)
    return tensor


def copy_from(source, target, non_blocking=False):
    on_host(target).copy_(on_host(source))
    return target


def autocasting(operator, *args, **kwargs):
    def cast(tensor):
        return tensor.to(torch.get_autocast_dtype("sim")) if tensor.is_floating_point() else tensor

    args, kwargs = tree_map_only(OnDevice, cast, (args, kwargs))
    with torch.autocast("sim", enabled=False):
        return operator(*args, **kwargs)


class AnyGenerator(type(HostGenerator)):
    """A backend that is written in Python cannot give torch a generator, so `torch.Generator("sim")` is the CPU's."""

    def __call__(cls, device="cpu"):
        return HostGenerator(on_host(torch.device(device)))

    def __instancecheck__(cls, instance):
        return isinstance(instance, HostGenerator)


_libraries = []  # a registration ends with its library


def install():
    _setup_privateuseone_for_python_backend("sim", backend)
    everything, operators = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _libraries.extend([everything, operators])
    everything.fallback(run, "PrivateUse1")
    for operator in FACTORIES:
        operators.impl(operator, partial(run, operator), "PrivateUse1")
    operators.impl("_copy_from", copy_from, "PrivateUse1")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in UNDER_AUTOCAST:
        operators.impl(name, partial(autocasting, getattr(aten, name).default), "AutocastPrivateUse1")
    torch.Generator = AnyGenerator("Generator", (HostGenerator,), {})
    torch._C._accelerator_isAllocatorInitialized = bool  # gives False, as torch has no allocator for it
    torch.autograd._engine_run_backward = partial(backend.run_backward, torch.autograd._engine_run_backward)
    torch.Tensor.pin_memory = lambda tensor, device=None: tensor
    torch.__future__.set_swap_module_params_on_conversion(True)  # so that tied weights stay tied
    os.environ.update(ACCELERATE_TORCH_DEVICE="sim", USE_HUB_KERNELS="0")  # they know only real devices by name
