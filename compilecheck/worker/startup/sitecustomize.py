"""Each Python that starts under `compilecheck run` runs this, since the command puts this folder on PYTHONPATH.

The program may start any Python, so this keeps to what Python 2 can run. That is why it defines no function.
"""

import os
import sys

if __name__ == "sitecustomize":
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    if sys.version_info >= (3, 10):  # noqa: UP036
        waiting = os.path.join(os.path.dirname(here), "waiting.py")
        try:
            with open(waiting, "rb") as source:
                exec(compile(source.read(), waiting, "exec"), {"__name__": "__main__", "__file__": waiting})
        except Exception:  # the command notices a process that is not watched, and the program must not
            pass

    # This runs the module that ours hides. If there is none, `site` gets the ImportError that it expects.
    ours = sys.modules.pop(__name__)  # Python 2 clears a module that nothing refers to
    __import__(__name__)
