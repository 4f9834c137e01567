from compilecheck.model.code import Owner, Roots
from compilecheck.runner.output import parse_dump

DUMP = """\
Fatal Python error: Segmentation fault

Thread 0x01 (most recent call first):
  File "/lib/threading.py", line 3 in wait

Current thread 0x02 (most recent call first):
  File "{folder}/gr\\xf6\\xdfe.py", line 2 in launch
  File "/lib/site/torch/_ops.py", line 9 in __call__
  File "/checker/job.py", line 1 in run

Extension modules: torch._C (total: 1)
"""


def test_the_faulting_threads_stack(write, tmp_path):
    write("größe.py", "def launch():\n    crash()\n")
    roots = Roots(str(tmp_path), "/lib/site/torch", "/checker", "/lib", ("/lib/site",))
    stack = parse_dump(DUMP.format(folder=tmp_path), roots)
    assert [(frame.owner, frame.function) for frame in stack] == [
        (Owner.TORCH, "__call__"),
        (Owner.USER, "launch"),
    ]
    assert (stack[-1].file, stack[-1].source) == ("größe.py", "    crash()")
    assert parse_dump("", roots) == ()
