"""The functions that a script from `--repro` may use. Each script gets those that it names."""

HELPERS = {
    "Bands": '''
class Bands(TorchDispatchMode):
    """Puts each tensor between two bands of one byte, and fills each `empty` with it."""

    WIDTH = 65536
    NEW = ("empty", "new_empty", "zeros", "new_zeros", "ones", "new_ones", "full", "new_full", "clone")

    def __init__(self, byte):
        super().__init__()
        self.byte, self.blocks = byte, []

    def guarded(self, tensor, is_blank=False):
        if not torch.is_tensor(tensor) or not tensor.numel() or 0 in tensor.stride():
            return tensor
        length = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
        block = torch.full((length * tensor.itemsize + 2 * self.WIDTH,), self.byte, dtype=torch.uint8)
        self.blocks.append(block := block.to(tensor.device))
        inner = block[self.WIDTH : -self.WIDTH].view(tensor.dtype).as_strided(tensor.shape, tensor.stride())
        return inner if is_blank else inner.copy_(tensor.detach())

    def around(self, args):
        return {name: self.guarded(value) for name, value in args.items()}

    def fill(self, tensor):
        tensor.untyped_storage().fill_(self.byte)

    def call(self, op, args):
        # `redispatch` goes straight to the kernel, so that this mode sees the kernel's allocations.
        device = next((one.device.type for one in tensors_in(args) if not one.is_cpu), "cpu")
        torch.manual_seed(0)
        keys = torch.DispatchKeySet(getattr(torch.DispatchKey, device.upper()))
        try:
            with self, torch.no_grad():
                return op.redispatch(keys, **args)
        except Exception as error:
            print("It refuses these arguments, which is fine:", error)
            sys.exit()

    def assert_untouched(self):
        for block in self.blocks:
            for place, band in ("before", block[: self.WIDTH]), ("after", block[-self.WIDTH :]):
                assert (count := (band != self.byte).sum()) == 0, f"{count} bytes {place} a tensor were written"

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return self.guarded(result, "empty" in func.__name__) if func.__name__.startswith(self.NEW) else result
''',
    "outcome": '''
def outcome(function, args, seed):
    """The outputs, the inputs and a module's state afterwards, and the gradients."""
    torch.manual_seed(seed)
    random.seed(seed)
    outputs = tensors_in(call(function, args))
    roots = [output for output in outputs if output.requires_grad]
    if roots:
        torch.autograd.backward(roots, weights_for(roots))
    gradients = [tensor.grad for tensor in tensors_in(args) if tensor.grad is not None]
    state, module = [], getattr(function, "_orig_mod", function)
    if isinstance(module, torch.nn.Module):
        gradients += [parameter.grad for parameter in module.parameters() if parameter.grad is not None]
        module.zero_grad()
        attributes = [value for part in module.modules() for value in vars(part).values()]
        state = [*module.buffers(), *filter(torch.is_tensor, attributes)]
    return [tensor.detach().clone() for tensor in outputs + tensors_in(args) + state + gradients]
''',
    "differentiable": """
def differentiable(op, args, places):
    torch.manual_seed(0)
    copies = {name: value.clone() if torch.is_tensor(value) else value for name, value in args.items()}
    outputs = tensors_in(op(**copies))
    return [outputs[place] for place in places]
""",
    "weights_for": """
def weights_for(outputs):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
""",
    "assert_same": """
def assert_same(actual, expected):
    is_coarse = any(tensor.itemsize == 2 and tensor.is_floating_point() for tensor in tensors_in(expected))
    for got, wanted in zip(tensors_in(actual), tensors_in(expected), strict=True):
        sizes = wanted.detach().abs().float() if wanted.is_complex() else wanted.detach().float().abs()
        scale = max([0.0, *sizes[sizes < 9e3].sort().values[-1:].tolist()])  # a larger number may be a mask
        share = (5e-2 if is_coarse else 1e-4) * (wanted.is_floating_point() or wanted.is_complex())
        got, wanted = (one.float() if one.itemsize == 1 else one for one in (got, wanted))
        torch.testing.assert_close(got, wanted, rtol=share, atol=share * scale, equal_nan=True, check_stride=False)
""",
    "with_strides": '''
def with_strides(tensor, strides):
    """The same values in another layout, with room behind them for a kernel that ignores it."""
    length = tensor.numel() + sum(size * stride for size, stride in zip(tensor.shape, strides))
    strided = tensor.new_zeros(length).as_strided(tensor.shape, strides)
    distinct = tuple(slice(None if stride else 1) for stride in strides)
    strided[distinct] = tensor[distinct]
    return strided.detach()
''',
    "tensors_in": """
def tensors_in(value):
    if isinstance(value, (dict, list, tuple)):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts for tensor in tensors_in(part)]
    if hasattr(value, "__dict__") and not (torch.is_tensor(value) or callable(value)):
        return tensors_in(vars(value))
    return [value] if torch.is_tensor(value) else []
""",
}
"""Each may use only those after it."""
