"""Sets up the tests' processes, and makes a test of every Python example in the Markdown files that pytest is given."""

import json
import os
import re
import runpy
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

SUPPORT = Path(__file__).parent / "integration_tests/support"


def pytest_configure(config):
    runpy.run_path(str(SUPPORT / "sitecustomize.py"))
    sys.path.append(str(SUPPORT))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")]))
    # Ranks on several hosts make the job's secret there.
    settings = tempfile.TemporaryDirectory()
    config.add_cleanup(settings.cleanup)
    os.environ["XDG_CONFIG_HOME"] = settings.name
    os.environ.pop("FNG_SECRET", None)
    # Or each of TRL's trainers would report to the hub.
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # This cache is the whole machine's, and would outlive a change to an operator's backward pass.
    os.environ["TORCHINDUCTOR_AUTOGRAD_CACHE"] = "0"
    # Or Inductor starts a process that imports torch for each instruction set that the CPU says it has.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Run only the first case of each test that is marked quick.")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        first = {}
        for item in items:
            if item.get_closest_marker("quick"):
                first.setdefault(item.nodeid.partition("[")[0], item)
        items[:] = first.values()


def pytest_runtest_setup():
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)  # so that no test depends on chance, or on those before it


def pytest_collect_file(parent, file_path):
    return Page.from_parent(parent, path=file_path) if file_path.suffix == ".md" else None


class Page(pytest.File):
    def collect(self):
        scripts = re.findall(r"^```python\n(.*?)^```", self.path.read_text(), re.DOTALL | re.MULTILINE)
        assert scripts or self.path.parent.parent.name != "packages", "A package's README needs a script."
        for number, script in enumerate(scripts, 1):
            yield pytest.Function.from_parent(self, name=f"example_{number}", callobj=runner(script, self.path))


def runner(script, page):
    """An example may start with the torchrun command for it, and marks its output with `# prints: `."""

    def run(tmp_path, monkeypatch):
        (tmp_path / "example.py").write_text(script)
        ranks = re.match(r"# torchrun --nproc-per-node (\d+)", script)
        # Forks share their imports, which are most of an example's time. A process group needs torchrun's store.
        has_group = bool(ranks and re.search("init_process_group|Trainer|Accelerator", script))
        if ranks and page.name != "README.md" and not has_group:
            from forks import printed_by_script

            printed = printed_by_script(int(ranks[1]), tmp_path / "example.py")
        else:
            if has_group and count_gpus() < int(ranks[1]):  # NCCL needs one for each rank
                monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
            with server_for(tmp_path / "example.py", page):
                printed = printed_by_command(ranks and ranks[1], tmp_path, has_group and page.name != "README.md")
        expected = re.findall(r"# prints: (.*)", script)
        assert expected, "An example must say what it prints."
        for line in expected:
            assert line in printed

    return run


@contextmanager
def server_for(script, page):
    """A client gets the server that its page starts, but on a free port."""
    if (usual := "http://127.0.0.1:8000") not in script.read_text():
        yield
        return
    words = re.search(r"fluidic (serve .*)", page.read_text())[1].split()
    command = sys.executable, "-m", "fluidic_cli", *words, "--port", "0", "--json"
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            script.write_text(script.read_text().replace(usual, json.loads(server.stdout.readline())["url"]))
            yield
        finally:
            server.kill()


def count_gpus():
    import torch

    return torch.cuda.device_count()


def printed_by_command(ranks, folder, forked):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks else []
    if forked:
        from forks import run_forked

        return run_forked(sys.executable, *launcher, "example.py", cwd=folder).stdout
    done = subprocess.run([sys.executable, *launcher, "example.py"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
