from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="lock",
    family=Family.BREAKS,
    strategies=(Strategy.DEFER_LOCK, Strategy.HOIST, Strategy.WRAP),
    summary="The traced code makes, takes or releases a lock.",
    why="""
        Kernel caches and registries guard themselves with locks. A graph runs none of the Python that it
        was traced from, so it could not take the lock, and Dynamo refuses to drop it.
    """,
    remedy="""
        Do the guarded lookup once, outside the compiled code. If the lock protects a launch, take it
        inside the custom op that launches.
    """,
    bad="""
        import threading
        import torch

        GUARD = threading.Lock()
        KERNELS = {"silu": torch.nn.functional.silu}

        def lookup(name):
            with GUARD:
                return KERNELS[name]

        def fn(x):
            return lookup("silu")(x)
    """,
    good="""
        import threading
        import torch

        GUARD = threading.Lock()
        KERNELS = {"silu": torch.nn.functional.silu}

        with GUARD:
            silu = KERNELS["silu"]

        def fn(x):
            return silu(x)
    """,
)

_LOCKS = (
    "_thread.lock", "_thread.RLock", "_thread.LockType", "threading.Condition", "threading.Semaphore",
    "threading.BoundedSemaphore", "threading.Event", "threading.Barrier", "threading._RLock",
    "multiprocessing.synchronize", "_multiprocessing.SemLock", "filelock",
)  # fmt: skip


def _is_cached_property(site: Site) -> bool:
    return any(frame.module == "functools" and frame.function.endswith("__get__") for frame in site.below[-1:])


def _describe(site: Site) -> str:
    if _is_cached_property(site):
        return "reads a `cached_property` for the first time, which takes a lock before Python 3.12"
    callee = site.callee
    if callee and not callee.method and (callee.is_class or callee.name.endswith(("allocate_lock", "RLock"))):
        return "makes a lock"
    return "releases a lock" if callee and callee.method in ("release", "__exit__") else "takes a lock"


def _remedy(site: Site) -> str:
    if _is_cached_property(site):
        return "Read the property once before compiling; it is a plain attribute from then on."
    return "Do the work that the lock guards outside the compiled code, or take the lock inside a custom op."


KIND = BreakKind(
    RULE,
    describe=_describe,
    remedy=_remedy,
    calls=("_thread.allocate_lock", "threading.RLock", "queue.Queue", "fcntl.flock", "fcntl.lockf", *_LOCKS),
    handles=_LOCKS,
)
