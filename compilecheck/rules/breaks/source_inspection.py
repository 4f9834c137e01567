from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="source-inspection",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code reads, parses or generates Python source.",
    why="""
        A kernel DSL builds its kernel on first use with `inspect`, `ast`, `compile` and `exec`. If that
        first use is under `torch.compile`, Dynamo tries to trace the DSL's compiler. An earlier uncompiled
        call can hide the break, so that it comes and goes with the order of calls.
    """,
    remedy="Build the kernel before compiling, at import or in `__init__`, and call the finished kernel.",
    bad="""
        def build():
            scope = {}
            exec("def kernel(x): return x * x", scope)
            return scope["kernel"]

        def fn(x):
            return build()(x)
    """,
    good="""
        def build():
            scope = {}
            exec("def kernel(x): return x * x", scope)
            return scope["kernel"]

        kernel = build()

        def fn(x):
            return kernel(x)
    """,
)

_GENERATORS = ("builtins.exec", "builtins.eval", "builtins.compile")


def _describe(site: Site) -> str:
    generates = bool(site.callee and site.callee.name in _GENERATORS)
    return "compiles or runs generated Python" if generates else "inspects Python source or frames"


KIND = BreakKind(
    RULE,
    describe=_describe,
    calls=("inspect", "ast", "_ast", "dis", "linecache", "tokenize", "symtable", "sys._getframe", *_GENERATORS),
    handles=("ast",),
)
