from ..rule import Family, Rule, Strategy
from .kind import BreakKind

RULE = Rule(
    id="subprocess",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code starts a process.",
    why="""
        Kernel code runs a compiler, or asks a tool for the GPU's architecture. A graph cannot hold a
        process, and torch's own error names whatever `subprocess` touches first, usually a lock.
    """,
    remedy="""
        Run the process once, at import or in `__init__`, and keep the answer in a variable.
        `functools.lru_cache` does not help: Dynamo traces the function behind the cache.
    """,
    bad="""
        import subprocess

        def tile():
            return 8 if subprocess.check_output(["uname", "-m"]).strip() == b"x86_64" else 4

        def fn(x):
            return x.reshape(-1, tile()).sum(1)
    """,
    good="""
        import subprocess

        TILE = 8 if subprocess.check_output(["uname", "-m"]).strip() == b"x86_64" else 4

        def fn(x):
            return x.reshape(-1, TILE).sum(1)
    """,
)

KIND = BreakKind(
    RULE,
    describe=lambda site: "starts a process",
    calls=(
        "subprocess", "_posixsubprocess", "asyncio.subprocess", "multiprocessing.process", "multiprocessing.pool",
        "multiprocessing.context.Process", "multiprocessing.context.BaseContext.Pool",
        "multiprocessing.context.BaseContext.Manager",
        "os.popen", "os.spawnv", "os.system", "os.fork", "os.posix_spawn", "os.posix_spawnp", "os.waitpid",
    ),
)  # fmt: skip
