from collections.abc import Iterator

from ...environment.facts import Environment, System, Tool
from ...model.report import Finding, Severity
from ..rule import Family, Rule
from .fault import Fault, Remedy, error_if, found, sign
from .shell import Shell

RULE = Rule(
    id="compiler-missing",
    family=Family.ENVIRONMENT,
    summary="There is no working C or C++ compiler.",
    why="""
        Inductor builds its CPU kernels with `$CXX`, or else g++. On a GPU, triton builds a small launcher with `$CC`,
        or else gcc or clang. Slim container images have neither. The one that this machine's device does not use
        is a warning or a note.
    """,
    remedy="Install g++, which brings gcc, or point `CXX` and `CC` at compilers that work.",
    bad="torch._inductor.exc.InvalidCxxCompiler: No working C++ compiler found in torch._inductor.config.cpp.cxx",
    good="-- Check for working CXX compiler: /usr/bin/c++ - skipped",
)


def _inspect(environment: Environment) -> Iterator[Finding]:
    cxx, cc = environment.tools.cxx, environment.tools.cc
    if cxx and not cxx.works:
        message = "there is no working C++ compiler, which inductor needs on the CPU"
        severity = error_if(environment.is_local and not environment.has_gpu)
        yield found(RULE, message, _for_cxx(environment), cxx.evidence, severity=severity)
    if cc and not cc.works:
        message = "there is no working C compiler, which triton needs on a GPU"
        severity = error_if(environment.has_gpu, otherwise=Severity.NOTE)
        yield found(RULE, message, _for_cc(environment), cc.evidence, severity=severity)


def _for_cxx(environment: Environment) -> Remedy:
    if spare := environment.tools.spare_cxx:
        return Remedy("Use the one that is installed:", Shell(environment.host).export("CXX", spare))
    return _install(environment, environment.tools.cxx)


def _for_cc(environment: Environment) -> Remedy:
    tool, cxx = environment.tools.cc, environment.tools.cxx
    if tool and tool.variable and cxx and cxx.works:
        return Remedy("Let triton find gcc or clang itself:", Shell(environment.host).unset(tool.variable))
    return _install(environment, tool)


def _install(environment: Environment, tool: Tool | None) -> Remedy:
    shell, system = Shell(environment.host), environment.host.system
    if system is System.WINDOWS:
        return _for_windows(environment)
    if system is System.MACOS:
        return Remedy("Install Apple's command line tools:", "xcode-select --install")
    command = shell.system_install(apt="g++", dnf="gcc-c++")
    if command and tool and tool.variable:
        command += f" && {shell.unset(tool.variable)}"
    return Remedy("Install g++, which brings gcc" + (":" if command else "."), command)


def _for_windows(environment: Environment) -> Remedy:
    return Remedy("Install Visual Studio's C++ build tools, and run from its x64 Native Tools prompt.")


_NO_CXX = "inductor finds no C++ compiler to build its CPU kernels with"
_NO_HEADERS = "MSVC cannot find its own `{0}`, since it runs without the variables of its developer prompt"
_MSVC_HEADERS = (
    r"(?:omp|std(?:def|lib|io|int|bool|arg)|crtdbg|corecrt|vcruntime|io|assert|math|limits|string|windows|basetsd)\.h"
    r"|algorithm|array|atomic|cmath|cstd(?:def|int|lib|io)|limits|memory|string|vector"
)
_BUILDERS = ("torch/_inductor", "cpp_extension")
FAULT = Fault(
    RULE,
    _inspect,
    signs=(
        sign(
            RULE,
            "[errno 2]",
            r"no such file or directory: '(\S+)'",
            "triton cannot run `{0}` to build its launcher",
            _for_cc,
            raised_in=("triton/runtime/build.py",),
        ),
        sign(RULE, "no working c++ compiler", r"no working C\+\+ compiler", _NO_CXX, _for_cxx),
        sign(RULE, " is not found", r"compiler: cl(\.exe)? is not found", _NO_CXX, _for_windows),
        sign(RULE, " is not found", r"compiler: (?!cl\b)\S+ is not found", _NO_CXX, _for_cxx),
        sign(
            RULE,
            "failed to find c",
            r"failed to find C(\+\+)? compiler",
            "triton finds no compiler to build its launcher with",
            _for_cc,
        ),
        sign(
            RULE,
            "cc1plus",
            r"cannot execute 'cc1plus'|error trying to exec 'cc1plus'",
            "gcc is installed without its C++ part",
            _for_cxx,
        ),
        sign(
            RULE,
            "not found",
            r"sh: (?:\w+ )?(?:\d+: )?(\S*(?:[cg]\+\+|gcc)[\d.-]*): (?:command )?not found",
            "the build cannot run `{0}`",
            _for_cxx,
        ),
        sign(
            RULE,
            "returned non-zero",
            r"\['(?:which|where)', '(c\+\+|g\+\+|cl)'\]' returned",
            "the build cannot find `{0}`",
            _for_cxx,
        ),
        sign(
            RULE,
            "[errno 2]",
            r"no such file or directory: '(\S*(?:\+\+|gcc|\bcc|clang)[\d.-]*)'",
            "the build cannot run `{0}`",
            _for_cxx,
            *_BUILDERS,
        ),
        sign(
            RULE,
            "fatal error",
            r"fatal error: (?:')?((?:std(?:def|lib|io|int)|omp)\.h|algorithm|cstddef|cstdint)"
            r"(?:')?(?:: no such file| file not found)",
            "the compiler is installed without its own `{0}`",
            _for_cxx,
        ),
        # MSVC translates its messages, but not their codes. C1034 says that no include path is set.
        sign(RULE, "c1083", rf"\bC1083\b.*?(?<![\w/\\.-])({_MSVC_HEADERS})(?![\w/\\.-])", _NO_HEADERS, _for_windows),
        sign(RULE, "c1034", r"\bC1034\b\W*([\w.]+)", _NO_HEADERS, _for_windows),
    ),
)
