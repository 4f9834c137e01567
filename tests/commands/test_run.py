import json
import os
import signal
import subprocess
import sys

import pytest

from ..support import run

KERNELS = """
    import torch

    @torch.compile(backend="eager")
    def rare(x):
        print("rare")
        return x + 1

    @torch.compile(backend="eager")
    def frequent(x):
        return x * 2 if x.sum() > 0 else x
"""
TRAINING = """
    import os, sys, torch
    from kernels import *
    rare(torch.ones(3))
    for _ in range(5):
        frequent(torch.ones(3))
"""
MIRROR = """
    import json, sys
    print(json.dumps([sys.argv, sys.path, __name__, sys.stdin.read(), "torch" in sys.modules, hasattr(sys, "custom")]))
"""
JSON = ("--format", "json", "-o", "report.json")


def result():
    with open("report.json") as file:
        return json.load(file)["results"][0]


def causes():
    return [(finding["rule"], finding["count"]) for finding in result()["findings"]]


@pytest.mark.parametrize("program", [["mirror.py"], ["-m", "mirror"]])
def test_the_program_cannot_tell_the_difference(write, program):
    write("mirror.py", MIRROR)
    site = write("site/sitecustomize.py", "import sys; sys.custom = True").parent
    arguments = [*program, "--format", "-m", "--", "a b", "--help"]
    options = {"input": "typed", "env": {**os.environ, "PYTHONPATH": str(site)}}
    watched = run("run", *arguments, **options)
    assert watched.stdout == subprocess.check_output([sys.executable, *arguments], text=True, **options)
    assert watched.returncode == 0
    assert "compiled nothing" in watched.stderr


def test_the_most_frequent_cause_comes_first(write):
    write("kernels.py", KERNELS)
    write("train.py", TRAINING)
    done = run("run", "train.py")
    assert (done.returncode, done.stdout) == (1, "rare\n")
    assert done.stderr.index("error[data-dependent]") < done.stderr.index("error[side-effect]")
    assert "runs 5 times" in done.stderr


@pytest.mark.parametrize(
    ("ending", "outcome", "count"),
    [("raise ValueError", "target-error", 5), ("os.kill(os.getpid(), 9)", "crash", 4)],
)
def test_a_program_that_fails_is_reported_and_is_no_pass(write, ending, outcome, count):
    write("kernels.py", KERNELS)
    write("train.py", f"{TRAINING}    {ending}")
    assert run("run", *JSON, "train.py").returncode == 2
    assert (result()["outcome"], causes()) == (outcome, [("data-dependent", count), ("side-effect", 1)])


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_program_once(write, send, number):
    write(
        "wait.py",
        f"""
        import signal
        awaited = [{int(number)}, signal.SIGUSR1]
        signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
        print("ready", flush=True)
        while signal.sigwait(awaited) != signal.SIGUSR1:
            print("received", flush=True)
        """,
    )
    with subprocess.Popen(
        [sys.executable, "-m", "compilecheck", "run", *JSON, "wait.py"],
        stdout=subprocess.PIPE,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        send(process.pid, number)
        assert process.stdout.readline() == b"received\n"
        process.send_signal(signal.SIGUSR1)  # it is passed on after any second copy of the first
        assert process.communicate(timeout=60)[0] == b""
    assert (process.returncode, result()["problem"]["message"]) == (2, f"the program was interrupted by {number.name}")


@pytest.mark.parametrize(("limit", "outcome"), [(("--timeout", "0.5"), "timeout"), (("--max-memory", "50M"), "memory")])
def test_limits_apply_when_they_are_given(write, limit, outcome):
    write("hog.py", "import time; held = b'x' * 2**27; time.sleep(600)")
    assert run("run", *limit, *JSON, "hog.py").returncode == 2
    assert result()["outcome"] == outcome


def test_an_interpreter_that_cannot_be_watched_is_no_pass(write):
    write("quiet.py", "")
    write("isolated", f'#!/bin/sh\nexec "{sys.executable}" -I "$@"').chmod(0o755)
    done = run("run", "--python", "./isolated", "quiet.py")
    assert done.returncode == 2
    assert "could not be watched" in done.stderr


def test_a_missing_script_is_named(write):
    write("train.py", "")
    done = run("run", "trian.py")
    assert (done.returncode, done.stderr) == (2, "error: there is no file `trian.py`. Did you mean `train.py`?\n")


def test_functions_that_share_a_wrapper_are_named_as_such(write):
    from compilecheck.rules.catalog import RULES

    write("shared.py", RULES["shared-wrapper"].bad + '\ntorch.compile(fn, backend="eager")(torch.ones(4))')
    assert run("run", *JSON, "shared.py").returncode == 1
    assert [finding["rule"] for finding in result()["findings"]] == ["shared-wrapper"]


def torchrun(write, ending):
    write("kernels.py", KERNELS)
    write(
        "train.py",
        f"""
        import time, torch, torch.distributed as dist
        from kernels import *
        dist.init_process_group("gloo")
        frequent(torch.ones(3))
        if dist.get_rank() == 1:
            rare(torch.ones(3))
        dist.barrier()
        {ending}
        """,
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [*launcher, "--nproc-per-node", "2", "-m", "compilecheck", "run", "train.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_two_ranks_give_one_report(write):
    done = torchrun(write, "dist.destroy_process_group()")
    assert done.returncode == 1
    assert done.stderr.count("Failed: 2 errors") == done.stderr.count("error[data-dependent]") == 1
    both, one = done.stderr.split("error[side-effect]")
    assert "= ranks: 0, 1\n" in both
    assert "= rank: 1\n" in one


@pytest.mark.slow
def test_a_rank_that_fails_is_named_though_the_other_hangs(write):
    done = torchrun(write, "time.sleep(600) if dist.get_rank() == 0 else 1 / 0")
    assert done.stderr.count("target-error: rank 1 exited with status 1") == 1
    assert "= ranks: 0, 1\n" in done.stderr


def test_sizes_that_settle_are_a_note_and_a_value_that_does_not_is_a_warning(write):
    write(
        "shapes.py",
        """
        import torch
        settles = torch.compile(lambda x, y: (x + 1, y + 1), backend="eager")
        for rows, others in ((4, 4), (5, 6), (1, 6), (5, 1), (1, 1), (7, 9)):
            settles(torch.ones(rows), torch.ones(others))
        @torch.compile(backend="eager")
        def changes(x, tag):
            return x + len(tag)
        for count in range(4):
            changes(torch.ones(2), "a" * count)
        """,
    )
    assert run("run", *JSON, "shapes.py").returncode == 0
    assert [(one["severity"], one["count"]) for one in result()["findings"]] == [("warning", 3), ("note", 4)]


@pytest.mark.slow
def test_a_run_with_other_arguments_or_no_compiles_leaves_the_baseline_alone(write):
    write("kernels.py", KERNELS)
    write(
        "modes.py",
        """
        import os, sys
        if "SKIP" not in os.environ:
            import kernels, torch
            getattr(kernels, sys.argv[1])(torch.ones(3))
        """,
    )
    for mode, variables in (("rare", {}), ("frequent", {}), ("rare", {"SKIP": "1"})):
        options = ("--baseline", "known.json", "--update-baseline")
        done = run("run", *options, "modes.py", mode, "--token=secret", env={**os.environ, **variables})
        assert (done.returncode, "0 removed" in done.stderr) == (0, True)
    with open("known.json") as file:
        assert "secret" not in file.read()


def test_a_forked_child_is_counted_exactly_and_an_optimizer_is_explained(write):
    write("kernels.py", KERNELS)
    write(
        "forks.py",
        """
        import multiprocessing, torch, kernels
        def work():
            for _ in range(7):
                kernels.frequent(torch.ones(3))
            weight = torch.ones(3, requires_grad=True)
            weight.grad = torch.ones(3)
            torch.compile(torch.optim.SGD([weight]).step, backend="eager")()
        multiprocessing.get_context("fork").Process(target=work).start()
        """,
    )
    assert run("run", *JSON, "forks.py").returncode == 1
    assert causes()[0] == ("data-dependent", 7)
    assert "on purpose" in result()["findings"][1]["message"]


@pytest.mark.slow
def test_children_that_were_not_watched_are_named_and_keep_their_entries_in_the_baseline(write):
    write("kernels.py", KERNELS)
    for name in ("own_path", "isolated", "replaced"):
        write(f"{name}.py", "import torch._dynamo")
    write(
        "parent.py",
        """
        import os, subprocess, sys, torch, kernels
        if "SPAWN" not in os.environ:
            sys.exit(kernels.rare(torch.ones(3)) is None)
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(3))
        list(torch.utils.data.DataLoader([1, 2], num_workers=1))
        subprocess.run([sys.executable, "own_path.py", "--token=secret"], env={**os.environ, "PYTHONPATH": "src"})
        subprocess.run(f"'{sys.executable}' -I isolated.py; true", shell=True)
        os.execve(sys.executable, [sys.executable, "replaced.py"], {})
        """,
    )
    options = ("--baseline", "known.json", "--update-baseline", *JSON, "parent.py")
    run("run", *options)
    assert run("run", *options, env={**os.environ, "SPAWN": "1"}).returncode == 0
    commands = [gap["reason"].split("`")[1].partition(" ")[2] for gap in result()["not_checked"]]
    assert commands == ["own_path.py", "-I isolated.py", "replaced.py"]
    with open("known.json") as file:
        assert len(json.load(file)["entries"]) == 1


@pytest.mark.slow
def test_torchs_own_helpers_are_not_listed_and_no_tensor_is_kept(write):
    write(
        "helpers.py",
        """
        import gc, operator, weakref, torch
        from torch._inductor import cpu_vec_isa
        from torch._inductor.compile_worker.subproc_pool import SubprocPool

        def picky(x):
            if len(x) > 1:
                raise ValueError

        def step():
            batch = torch.ones(2)
            try:
                torch.compile(lambda x: picky(x + 1), backend="eager")(batch)
            except ValueError:
                pass
            return weakref.ref(batch)

        batch = step()
        gc.collect()
        pool = SubprocPool(1)
        print(batch() is None, pool.submit(operator.add, 1, 2).result())
        pool.shutdown()
        cpu_vec_isa.pick_vec_isa()
        """,
    )
    done = run("run", *JSON, "helpers.py")
    assert (done.returncode, done.stdout, result()["not_checked"]) == (0, "True 3\n", [])


@pytest.mark.parametrize(
    ("switch", "line", "status"),
    [
        ("TORCHDYNAMO_DISABLE=1", "", 2),
        ("TORCH_COMPILE_DISABLE=1", "", 2),
        ("config.disable", "torch._dynamo.config.disable = True", 2),
        ("force_eager", "torch.compiler.set_stance('force_eager')", 2),
        ("eager_on_recompile", "fn(torch.ones(3)); torch.compiler.set_stance('eager_on_recompile')", 0),
        ("force_eager", "fn(torch.ones(3)); torch.compiler.set_stance('force_eager')", 0),
    ],
)
@pytest.mark.slow
def test_a_switch_that_turns_dynamo_off_is_named(write, switch, line, status):
    write("off.py", f"import torch\nfn = torch.compile(lambda x: x + 1, backend='eager')\n{line}\nfn(torch.ones(3))")
    variables = {} if line else dict([switch.split("=")])
    assert run("run", *JSON, "off.py", env={**os.environ, **variables}).returncode == status
    assert [switch in gap["reason"] for gap in result()["not_checked"]] == [True]


def test_events_that_cannot_be_written_fail_the_run_and_not_the_program(write):
    write("kernels.py", KERNELS)
    write(
        "full.py",
        """
        import resource, torch, kernels
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        kernels.rare(torch.ones(3))
        """,
    )
    done = run("run", *JSON, "full.py")
    assert (done.returncode, done.stdout, result()["outcome"]) == (2, "rare\n", "internal-error")


def test_a_nested_run_gives_its_own_report_and_the_outer_one_says_so(write):
    write("kernels.py", KERNELS)
    write("train.py", TRAINING)
    write("outer.py", "import subprocess, sys; subprocess.run([sys.executable, '-m', 'compilecheck', *sys.argv[1:]])")
    done = run("run", "outer.py", "run", *JSON, "train.py")
    assert causes() == [("data-dependent", 5), ("side-effect", 1)]
    assert "train.py` loaded torch" in " ".join(done.stderr.split())
