from ...model.breaks import ErrorKind
from ...model.phrases import joined
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="missing-fake",
    family=Family.BREAKS,
    strategies=(Strategy.ADD_DEFAULTS, Strategy.WRITE_FAKE),
    summary="A custom op has no fake implementation, or one that cannot run on fake tensors.",
    why="""
        Dynamo never runs an op while tracing. It needs a fake: a function that gives the shapes, dtypes and
        strides of the outputs from those of the inputs, without reading any data.
    """,
    remedy="Register one with `register_fake`. It should do no more than allocate the outputs.",
    bad="""
        import torch

        @torch.library.custom_op("example::row_sums", mutates_args=())
        def row_sums(x: torch.Tensor) -> torch.Tensor:
            return x.sum(1)

        def fn(x):
            return row_sums(x) + 1
    """,
    good="""
        import torch

        @torch.library.custom_op("example::row_sums", mutates_args=())
        def row_sums(x: torch.Tensor) -> torch.Tensor:
            return x.sum(1)

        @row_sums.register_fake
        def _(x):
            return x.new_empty(x.shape[0])

        def fn(x):
            return row_sums(x) + 1
    """,
)


def _describe(site: Site) -> str:
    assert site.op
    if site.op.missing_defaults:
        lacking = joined([f"`{name}`" for name, _ in site.op.missing_defaults])
        return f"calls the op `{site.op.name}`, whose fake has no default for {lacking}, as the op has"
    if site.op.has_fake:
        return f"calls the op `{site.op.name}`, whose fake raises {site.found.explanation}"
    return f"calls the op `{site.op.name}`, which has no fake to tell Dynamo the shapes of its outputs"


def _remedy(site: Site) -> str:
    assert site.op
    if site.op.missing_defaults:
        defaults = ", ".join(map("=".join, site.op.missing_defaults))
        return f"Write `{defaults}` in the fake too. The dispatcher leaves out an argument that equals its default."
    if site.op.has_fake:
        return f"Make the fake of `{site.op.name}` use only shapes, dtypes and strides, never data or addresses."
    definition = site.op.definition
    decorator = (
        f"{definition.function}.register_fake" if definition else f'torch.library.register_fake("{site.op.name}")'
    )
    return f"Under `@{decorator}`, add a function with the op's parameters that returns empty tensors like its outputs."


KIND = BreakKind(
    RULE,
    describe=_describe,
    remedy=_remedy,
    matches=lambda site: site.op is not None and site.found.error_kind is ErrorKind.FAKE_FAILED,
    can_be_hoisted=False,
)
