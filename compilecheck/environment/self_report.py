"""Runs in the interpreter that is being checked, and prints as JSON what only that interpreter can know.

It keeps to syntax that any Python 3 can read, and imports neither torch nor triton.
"""

import sys


def main() -> None:
    has_script_folder = not getattr(sys.flags, "safe_path", False)
    if has_script_folder:
        del sys.path[0]

    import importlib.util
    import json
    import os
    import platform
    import site
    import sysconfig

    def location(name: str) -> "str | None":
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            return None
        return next(iter(spec.submodule_search_locations or ()), spec.origin) if spec else None

    include = sysconfig.get_path("include")
    if sys.platform == "linux":  # Debian's own scheme points into /usr/local
        include = sysconfig.get_path("include", "posix_prefix")
    report = {
        "version": ".".join(map(str, sys.version_info[:3])),
        "free_threaded": bool(sysconfig.get_config_var("Py_GIL_DISABLED")),
        "system": platform.system(),
        "prefix": sys.prefix,
        "base_prefix": sys.base_prefix,
        "include": include,
        "path": list(sys.path),
        "sites": [*site.getsitepackages(), site.getusersitepackages()],
    }
    modules = {name: location(name) for name in ("torch", "setuptools", "pip", "flydsl")}
    if has_script_folder:  # as for a script in the working directory, now that we import no more
        sys.path.insert(0, os.getcwd())
    modules["triton"] = location("triton")
    sys.stdout.write("\n" + json.dumps(dict(report, modules=modules)) + "\n")


if __name__ == "__main__":
    main()
