import re

from ...environment.builds import series
from ...environment.facts import Environment
from ...environment.log import Spot, frames_in
from ...model.code import Owner
from ...model.report import Finding
from ..rule import Family, Rule, Sign
from .fault import Fault, Remedy, found
from .releases import Series
from .shell import Shell

RULE = Rule(
    id="torch-too-old",
    family=Family.ENVIRONMENT,
    summary="A library uses something that this torch does not have yet.",
    why="""
        Kernel libraries take up torch's newest functions quickly, and seldom say so in their requirements. pip then
        installs them beside a torch that lacks one. The rule knows which release added each function that kernel
        libraries commonly use, so a misspelled name is not reported.
    """,
    remedy="Upgrade torch, or install an older release of the library.",
    bad="AttributeError: module 'torch.library' has no attribute 'triton_op'",
    good="AttributeError: module 'torch.library' has no attribute 'costum_op'",
)

ADDED = {
    (2, 0): "compile func _dynamo nn.functional.scaled_dot_product_attention",
    (2, 1): "compiler export float8_e4m3fn float8_e5m2",
    (2, 2): "library.impl_abstract utils._pytree.register_pytree_node float8_e4m3fnuz float8_e5m2fnuz",
    (2, 3): "compiler.is_compiling compiler.is_dynamo_compiling nn.attention get_default_device uint16 uint32 uint64",
    (2, 4): (
        "library.custom_op library.register_fake library.register_autograd library.register_kernel library.opcheck "
        "amp.custom_fwd amp.custom_bwd nn.RMSNorm nn.functional.rms_norm serialization.add_safe_globals"
    ),
    (2, 5): "library.register_vmap library.infer_schema nn.attention.flex_attention distributed.tensor.DTensor",
    (2, 6): "library.triton_op library.wrap_triton compiler.set_stance accelerator distributed.fsdp.fully_shard int1",
    (2, 7): "library.register_autocast compiler.is_exporting compiler.save_cache_artifacts float8_e8m0fnu",
    (2, 8): "Tag.cudagraph_unsafe Tag.needs_exact_strides compiler.nested_compile_region float4_e2m1fn_x2",
}
_FIRST_WITH: dict[str, Series] = {
    f"torch.{name}".lower(): release for release, names in ADDED.items() for name in names.split()
}


def _lacks(match: re.Match[str], spot: Spot, environment: Environment) -> Finding | None:
    name = ".".join(filter(None, (match["module"], match.groupdict().get("name"))))
    name = re.sub(r"^(torch\._C\.)?Tag\b", "torch.Tag", name, flags=re.IGNORECASE)
    needed, torch = _FIRST_WITH.get(name.lower()), environment.torch
    if needed is None or (torch and series(torch.version) >= needed):
        return None
    libraries = [frame.package for frame in frames_in(spot.traceback) if frame.owner is Owner.LIBRARY]
    release, user = ".".join(map(str, needed)), f"`{libraries[-1]}`" if libraries else "the code"
    message = f"{user} uses `{name}`, which came with torch {release}"
    advice = f"{'Install an older release of it, or upgrade' if libraries else 'Upgrade'} torch, from the same index:"
    remedy = Remedy(advice, Shell(environment.host).pip("install", "--upgrade", f"torch>={release}"))
    return found(RULE, message, remedy, *([f"torch {torch.version} is installed"] if torch else []))


FAULT = Fault(
    RULE,
    signs=(
        Sign(
            "has no attribute",
            r"(?:module|object) '(?P<module>torch[\w.]*|Tag)' has no attribute '(?P<name>\w+)'",
            _lacks,
        ),
        Sign("cannot import name", r"cannot import name '(?P<name>\w+)' from '(?P<module>torch[\w.]*)'", _lacks),
        Sign("no module named", r"no module named '(?P<module>torch\.[\w.]+)'", _lacks),
    ),
)
