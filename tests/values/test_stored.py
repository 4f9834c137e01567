import io
import json
import random
import types
import zipfile

import pytest
import torch

from compilecheck.probes.survey.names import finder
from compilecheck.values.stored import NotSaved, Reader, Writer

DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64)
SCALARS = (None, True, -3, 0.25, float("inf"), "é\n", b"\0", 1j, torch.float16, slice(1, None), torch.Size([2]))


def read(archive):
    reader = Reader(archive, finder("nothing"), lambda kind: kind)
    return reader.read("value"), reader.tensors


def round_trip(value):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        writer = Writer(archive, finder("nothing"), 2**20)
        writer.write("value", value)
        return writer.tensors, *read(archive)


def random_value(draw, bases, depth=0):
    kind = draw.choice(["view", "base", "scalar", *["list", "tuple", "dict", "object"] * (depth < 3)])
    if kind == "scalar":
        return draw.choice(SCALARS)
    if kind in ("view", "base"):
        base = draw.choice(bases)
        views = (base.t(), base[1:, ::2], base[2, 3], base[:0], base[:1].expand(3, 5))
        return draw.choice(views) if kind == "view" else base
    parts = {f"p{index}": random_value(draw, bases, depth + 1) for index in range(draw.randrange(4))}
    values = list(parts.values())
    return {"list": values, "tuple": tuple(values), "dict": parts, "object": types.SimpleNamespace(**parts)}[kind]


def layouts(tensors):
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors]
    return [
        (tensor.tolist(), tensor.dtype, tensor.stride(), tensor.storage_offset(), tensor.requires_grad, tensor.is_leaf,
         storages.index(storage))
        for tensor, storage in zip(tensors, storages, strict=True)
    ]  # fmt: skip


def outline(value, tensors):
    if isinstance(value, torch.Tensor):
        return [value is tensor for tensor in tensors]
    if isinstance(value, dict | types.SimpleNamespace):
        return type(value), outline(list((value if isinstance(value, dict) else vars(value)).items()), tensors)
    return type(value), [outline(part, tensors) for part in value] if isinstance(value, list | tuple) else value


@pytest.mark.parametrize("seed", range(40))
def test_values_keep_their_structure_layouts_and_aliases(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    bases = [(torch.randn(4, 5) * 9).to(draw.choice(DTYPES)), torch.randn(4, 5, requires_grad=True)]
    value = [random_value(draw, bases) for _ in range(4)]
    tensors, loaded, loaded_tensors = round_trip(value)
    assert outline(loaded, loaded_tensors) == outline(value, tensors)
    assert layouts(loaded_tensors) == layouts(tensors)


def test_a_module_is_rebuilt_with_its_tied_weights():
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.GELU(), torch.nn.Linear(3, 3)), torch.randn(3)
    model[2].weight = model[0].weight
    _, loaded, _ = round_trip(model)
    assert torch.equal(loaded(x), model(x))
    assert loaded[2].weight is loaded[0].weight


@pytest.mark.parametrize(
    "value", [io.BytesIO(), print, lambda: 0, [torch.ones(2).data_ptr()], torch.eye(2).to_sparse()]
)
def test_a_handle_or_an_address_is_not_saved(value):
    with pytest.raises(NotSaved):
        round_trip([value])


@pytest.mark.parametrize("name", ["os:system", "builtins:eval", "torch.nn.modules.module:torch.load", "torch:load"])
def test_a_file_cannot_name_other_code(name):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.writestr("value", json.dumps(["name", name]))
        with pytest.raises(LookupError):
            read(archive)
