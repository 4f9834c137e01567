from collections.abc import Iterator

from ...environment.facts import Cache, Environment
from ...model.report import Finding, Severity
from ..rule import Family, Rule
from .fault import Fault, Remedy, error_if, found, sign
from .shell import Shell, in_turn

RULE = Rule(
    id="cache-unusable",
    family=Family.ENVIRONMENT,
    summary="A cache folder cannot be written or run from, or holds a torn file.",
    why="""
        Inductor and triton build into their caches and load the result from there, so a read-only home folder or a
        `noexec` mount stops every compile. A process that is killed, or ranks that share a network folder, can leave
        half a file, on which the kernel that it belongs to fails from then on.
    """,
    remedy="""
        Point `TORCHINDUCTOR_CACHE_DIR` and `TRITON_CACHE_DIR` at a local folder, one for each rank. Delete torn files;
        they are built again.
    """,
    bad="PermissionError: [Errno 13] Permission denied: '/.triton'",
    good="PermissionError: [Errno 13] Permission denied: '/data/train.json'",
)

_FILES_SHOWN = 3
_MOST_IN_A_COMMAND = 20


def _inspect(environment: Environment) -> Iterator[Finding]:
    for cache in environment.caches:
        if cache.trouble:
            command = Shell(environment.host).export(cache.variable, cache.alternative)
            remedy = Remedy("Use a folder that works:", command) if command else _move(environment)
            is_needed = cache.owner == "inductor" or (cache.owner == "triton" and environment.has_gpu)
            severity = error_if(is_needed, otherwise=Severity.NOTE if cache.owner == "extension" else Severity.WARNING)
            yield found(
                RULE, f"the {cache.owner} cache is unusable", remedy, f"{cache.path} {cache.trouble}", severity=severity
            )
        elif cache.torn:
            message = f"the {cache.owner} cache holds {len(cache.torn)} torn file{'s' if cache.torn[1:] else ''}"
            evidence = (f"{path} is empty or cut short" for path in cache.torn[:_FILES_SHOWN])
            yield found(RULE, message, _delete(environment, cache), *evidence, severity=Severity.WARNING)


def _delete(environment: Environment, cache: Cache) -> Remedy:
    """Return a remedy that deletes only the torn files, since the folder may hold more than the cache."""
    advice = "Delete what is torn while nothing is compiling; it is built again:"
    if len(cache.torn) > _MOST_IN_A_COMMAND:
        advice = f"Delete what is torn while nothing is compiling. These are the first {_MOST_IN_A_COMMAND}:"
    return Remedy(advice, Shell(environment.host).remove_files(*cache.torn[:_MOST_IN_A_COMMAND]))


def _move(environment: Environment) -> Remedy:
    shell = Shell(environment.host)
    exports = (shell.export(f"{name.upper()}_CACHE_DIR", f"/var/tmp/{name}") for name in ("torchinductor", "triton"))
    return Remedy("Move the caches to a local folder that can be written and run from, such as:", in_turn(exports))


def _start_afresh(environment: Environment) -> Remedy:
    advice = (
        "Delete the caches while nothing is compiling. If ranks share a network folder, give each its own "
        "TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR. To find the torn files, run this there:"
    )
    return Remedy(advice, "compilecheck env --quick")


_FOLDERS = r"'\S*(?:\.triton\b|torchinductor|torch_extensions|triton[-_/]?cache)"
_CACHE_CODE = (
    "triton/runtime/cache.py", "cache_dir_utils.py", "runtime/autotune_cache.py", "_inductor/remote_cache.py",
)  # fmt: skip
_READS_CACHE = (*_CACHE_CODE, "triton/compiler/compiler.py", "triton/runtime/autotuner.py", "_inductor/codecache.py")
_BUILT = r"(?:torchinductor|\.triton|torch_extensions|cuda_utils|hip_utils|__triton_launcher|/c[a-z2-7]{51}\.)"
_REFUSALS = (
    "permission denied|read-only file system|no space left on device|"
    "disk quota exceeded|not a directory|stale file handle"
)
_UNWRITABLE = "a cache folder cannot be written ({0})"
_NOEXEC = "what was built cannot be loaded: the cache is on a file system mounted `noexec`"
_TORN = "a file in a compile cache is empty or cut short"
FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(RULE, "[errno ", rf"({_REFUSALS}): {_FOLDERS}", _UNWRITABLE, _move),
        sign(
            RULE,
            "[errno ",
            rf"\[Errno \d+\] ({_REFUSALS})",
            _UNWRITABLE,
            _move,
            raised_in=(*_CACHE_CODE, "_inductor/codecache.py"),
        ),
        sign(
            RULE,
            "[errno ",
            r"\[Errno \d+\] (no such file or directory|file exists)",
            _UNWRITABLE,
            _move,
            raised_in=_CACHE_CODE,
        ),
        sign(RULE, "failed to map segment", rf"{_BUILT}.*failed to map segment", _NOEXEC, _move),
        sign(
            RULE,
            "failed to map segment",
            "failed to map segment",
            _NOEXEC,
            _move,
            "_inductor/codecache.py",
            "triton/runtime/build.py",
            "triton/backends",
        ),
        sign(RULE, "jsondecodeerror", "JSONDecodeError: ", _TORN, _start_afresh, raised_in=_READS_CACHE),
        sign(RULE, ".so: ", rf"{_BUILT}.*\.so: (file too short|invalid ELF header)", _TORN, _start_afresh),
    ),
)
