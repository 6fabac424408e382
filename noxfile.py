"""Every check of the project. `uv run nox` runs them all, and `uv run nox -s quick` the main ones."""

import glob
import itertools
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv"
nox.options.reuse_venv = "yes"
nox.options.error_on_missing_interpreters = True
nox.options.allow_parallel = True
nox.options.parallel = 2
# The longest start early, so that both lanes end together.
nox.options.sessions = [
    "fluidic-expert-fabric",
    "lint",
    "protocol",  # while the first lane compiles torch to bytecode for both
    "integration",
    "fng",  # it sleeps much, so the other lane should still have work
    "pim-moe-core",
    "types",
    "soft-roce",
    "pim-hbm-bypass",
    "heartbeats",
    "rdma-short",
]

TOP = "fluidic-expert-fabric"
# With the extras that their tests need.
LOWER_PACKAGES = {
    "fng": ["jax", "nixl", "torch"],
    "pim-hbm-bypass": ["nvml", "torch"],
    "pim-moe-core": ["jax", "torch"],
}
PACKAGES = [*LOWER_PACKAGES, TOP]
VERBS_TESTS = [f"packages/fng/tests/transports/test_{stem}.py" for stem in ("conformance", "verbs")]
# They are large, and must suit the machine's driver.
LEFT_TO_THE_HOST = [f"--prune={name}" for name in ("numpy", "nvidia-cuda-runtime", "torch")]
BUNDLE_MIB = 60
SANITIZERS = {"asan": "address", "ubsan": "undefined", "tsan": "thread"}
# The tests that reach most native code in the least time.
SANITIZED_TESTS = {
    "fng": ["exchange", "transports/test_conformance.py", "cuda/test_cuda_gpudirect.py"],
    "pim-moe-core": [
        f"for_torch/test_{stem}.py" for stem in ("routing", "moe", "gradients", "packed", "prepared", "program")
    ],
}


def set_test_variables(session: nox.Session) -> None:
    # The tests start many processes that import torch, so Python must keep what it compiles.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
    # A thread that spins would take the core that the other lane needs.
    session.env["OMP_WAIT_POLICY"] = "passive"
    # Tests that are not about a GPU expect models on the CPU. The sessions that want one show it again.
    session.env["CUDA_VISIBLE_DEVICES"] = ""


def sync(session: nox.Session, *arguments: str) -> None:
    """Make the session's environment hold exactly this part of the workspace."""
    set_test_variables(session)
    variables = {} if session.venv_backend == "none" else {"UV_PROJECT_ENVIRONMENT": session.virtualenv.location}
    session.run_install("uv", "sync", "--no-default-groups", "--quiet", *arguments, env=variables, external=True)


def use_workspace(session: nox.Session, *groups: str) -> None:
    """Add to the environment in which `uv run` has started nox, and in which Python compiles torch only once."""
    sync(session, "--inexact", *(f"--group={group}" for group in groups), *["--extra=cuda13"] * finds_gpu())


def finds_gpu() -> bool:
    listing = shutil.which("nvidia-smi") and subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return "GPU 0" in (listing or "")


def tracked_files(*patterns: str) -> list[str]:
    listing = ["git", "ls-files", "--cached", "--others", "--exclude-standard", *patterns]
    return subprocess.check_output(listing, text=True).splitlines()


def lint_commands() -> list[list[str]]:
    native = tracked_files("*.cpp", "*.h", "*.cu", "*.cuh")
    return [["ruff", "check"], ["ruff", "format", "--check"], ["clang-format", "--dry-run", "-Werror", *native]]


@nox.session(venv_backend="none")
def lint(session: nox.Session) -> None:
    """ruff on all Python, and clang-format on C++ and CUDA."""
    use_workspace(session, "lint")
    for command in lint_commands():
        session.run(*command, log=False)


@nox.session(venv_backend="none")
def types(session: nox.Session) -> None:
    """mypy on the source."""
    use_workspace(session, "types")
    session.run("mypy")


@nox.session(venv_backend="none")
def quick(session: nox.Session) -> None:
    """Lint, types, the rules of the design, and one path through each feature. It needs no model, root or QEMU."""
    use_workspace(session, "lint", "types", "test", "tools", "clients", "cuda-compile")
    folders = [f"packages/{TOP}/tests", "integration_tests", *(f"packages/{each}/tests" for each in LOWER_PACKAGES)]
    # Apart, since the first test of a run decides what all its ranks have imported already.
    tests = [["pytest", "-q", "--quick", folder, *session.posargs] for folder in folders]

    def run(command: list[str]) -> None:
        output = session.run(*command, env={"HF_HUB_OFFLINE": "1"}, silent=True, log=False)
        session.log(f"{' '.join(command[:4])}: {str(output).strip().rpartition(chr(10))[2] or 'passed'}")

    with ThreadPoolExecutor(2) as lanes:
        list(lanes.map(run, [*lint_commands(), tests[0], ["mypy"], *tests[1:]]))


@nox.session
def lowest(session: nox.Session) -> None:
    """The quick tests, on the lowest version of each library that the packages allow."""
    ranges = []
    for package in PACKAGES:
        project = tomllib.loads(Path("packages", package, "pyproject.toml").read_text())["project"]
        extras = [each for name, each in project["optional-dependencies"].items() if not name.startswith("cuda")]
        ranges += [
            each for each in itertools.chain(project["dependencies"], *extras) if not each.startswith(tuple(PACKAGES))
        ]
    groups = tomllib.loads(Path("pyproject.toml").read_text())["dependency-groups"]
    sources = [os.path.abspath(f"packages/{package}") for package in PACKAGES]
    set_test_variables(session)
    session.env["HF_HUB_OFFLINE"] = "1"
    # Outside the workspace, whose constraints would choose the versions that CI tests.
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        Path("ranges.txt").write_text("\n".join(ranges))
        resolve = "uv", "pip", "compile", "--quiet", "--resolution=lowest-direct", "--python", f"{session.bin}/python"
        session.run(*resolve, "ranges.txt", "--no-annotate", "-o", "all.txt", external=True)
        names = {re.split("[<>=]", each)[0] for each in ranges}
        floors = [line for line in Path("all.txt").read_text().splitlines() if line.partition("==")[0] in names]
        others = (each for name in ("test", "tools", "clients", "cuda-compile") for each in groups[name])
        install_from(session, *sources, *floors, *others)
    for package in PACKAGES:
        session.run("pytest", "-q", "--quick", f"packages/{package}/tests", *session.posargs)


def install_alone(session: nox.Session, package: str) -> None:
    sync(session, "--only-group=test", "--only-group=cuda-compile", "--inexact")
    sync(session, "--package", package, *(f"--extra={extra}" for extra in LOWER_PACKAGES[package]), "--inexact")
    share_bytecode(Path(session.virtualenv.location))


def share_bytecode(environment: Path) -> None:
    """Link what Python has compiled in the workspace's environment. It compiles again if a source differs."""
    workspace = Path(sysconfig.get_path("purelib"))
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    for compiled in workspace.rglob(f"__pycache__/*.{sys.implementation.cache_tag}.pyc"):
        link = packages / compiled.relative_to(workspace)
        # A folder without its source would pass for an installed package.
        if (link.parents[1] / f"{link.name.partition('.')[0]}.py").exists():
            with suppress(OSError):
                link.parent.mkdir(exist_ok=True)
                link.hardlink_to(compiled)


def add_package_session(package: str) -> None:
    def tests(session: nox.Session) -> None:
        use_workspace(session, "test", "tools", "clients") if package == TOP else install_alone(session, package)
        paths = f"packages/{package}/tests", f"packages/{package}/README.md"
        session.run("pytest", "-m", "not rdma and not heartbeats", *paths, *session.posargs)

    tests.__doc__ = f"The tests of {package}, with only it and the packages below it installed."
    nox.session(tests, name=package, venv_backend="none" if package == TOP else None)


for name in PACKAGES:
    add_package_session(name)


@nox.session(venv_backend="none")
def protocol(session: nox.Session) -> None:
    """Spin on the models of serving and joining, and on each again without one of its rules."""
    if not shutil.which("spin"):
        session.skip("Spin is not installed. On Debian, run: sudo apt-get install spin")
    session.run("python", "protocol/check.py")


@nox.session(venv_backend="none", allow_parallel=False)
def heartbeats(session: nox.Session) -> None:
    """The tests of fng in which a live rank has a second or two for its heartbeat. Nothing runs beside them."""
    use_workspace(session, "test")
    session.run("pytest", "-m", "heartbeats and not rdma", "packages/fng/tests", *session.posargs)


@nox.session(venv_backend="none")
def integration(session: nox.Session) -> None:
    """All four packages together: the command, a pretrained model, and the docs' examples. On a GPU if there is one."""
    has_gpu, arguments = finds_gpu(), [each for each in session.posargs if each != "--require-gpu"]
    if not has_gpu and arguments != session.posargs:
        session.error("--require-gpu was given, but nvidia-smi lists no GPU.")
    use_workspace(session, "test", "tools", "clients", "bench", *["gpu"] * has_gpu)
    del session.env["CUDA_VISIBLE_DEVICES"]
    # Ranks are forked, which fails once their parent has started CUDA, and several share the card.
    session.env.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    if has_gpu:
        session.run("tools/test-gpu", external=True)
    session.run("pytest", "integration_tests", "README.md", "docs", *arguments)


@nox.session(allow_parallel=False)
def rdma(session: nox.Session) -> None:
    """The verbs transport, on this machine's card, or else on Soft-RoCE in a virtual machine."""
    sync(session, "--group", "test", "--compile-bytecode", *["--extra=cuda13"] * finds_gpu())
    del session.env["CUDA_VISIBLE_DEVICES"]
    # Apart, since the first test of a run decides what all its ranks have imported already.
    run_on_verbs(session, "rdma", *VERBS_TESTS)
    # On a mock card. It also builds the emulated kernels, for which the virtual machine is too slow.
    session.run("pytest", "packages/fng/tests/cuda/test_cuda_gpudirect.py")
    run_on_verbs(session, "rdma", "integration_tests/test_rdma.py")


@nox.session(name="rdma-short", allow_parallel=False)
def rdma_short(session: nox.Session) -> None:
    """The part of `rdma` that needs no torch, and takes two minutes on Soft-RoCE."""
    sync(session, "--only-group=test", "--inexact", "--compile-bytecode")
    sync(session, "--package", "fng", "--inexact", "--compile-bytecode")
    run_on_verbs(session, "rdma and not long", *VERBS_TESTS)


@nox.session(name="soft-roce", venv_backend="none")
def soft_roce(session: nox.Session) -> None:
    """Fetch what the virtual machine needs while other sessions run, since `rdma-short` runs alone."""
    if machine := verbs_machine(session):
        session.run(*machine, "--fetch", external=True)


def verbs_machine(session: nox.Session) -> list[str]:
    """What to put before a command so that it finds an RDMA card."""
    if glob.glob("/sys/class/infiniband/*"):
        return []
    machine = os.path.abspath("tools/with-soft-roce")
    session.env["SOFT_ROCE_TIMEOUT"] = "3600"
    if subprocess.run([machine, "--check"]).returncode:
        if os.geteuid() != 0:
            session.skip("There is no RDMA card. On Debian, first run: sudo tools/with-soft-roce --install")
        session.run(machine, "--install", external=True, silent=True)
    return [machine]


def run_on_verbs(session: nox.Session, marks: str, *files: str) -> None:
    machine = verbs_machine(session)
    session.run("pytest", "-m", marks, "packages/fng/tests/transports/test_verbs_abi.py")
    # Every import is slow on an emulated CPU, so pytest loads only the plug-in that it needs.
    pytest = [
        os.path.abspath(f"{session.bin}/pytest"),
        "--disable-plugin-autoload",
        "-p",
        "timeout",
        "-p",
        "no:cacheprovider",
    ]
    command = [*machine, *pytest, "-m", marks, *map(os.path.abspath, files)]
    # The virtual machine caches all files but those under its working directory.
    with tempfile.TemporaryDirectory() as elsewhere, session.chdir(elsewhere):
        session.run(*command, *session.posargs, external=True)


def add_sanitizer_session(name: str) -> None:
    def tests(session: nox.Session) -> None:
        # Built apart from the workspace, whose modules would otherwise be replaced.
        flags = f"-fsanitize={SANITIZERS[name]} -fno-sanitize-recover -g1"
        sync(session, "--only-group=test", "--inexact")
        sources = "./packages/fng[torch]", "./packages/pim-hbm-bypass", "./packages/pim-moe-core[torch]"
        install_from(
            session, *sources, f"--config-settings=cmake.define.CMAKE_CXX_FLAGS={flags}", "-Cinstall.strip=false"
        )

        def library(stem: str) -> str:
            return subprocess.check_output(["c++", f"-print-file-name=lib{stem}.so"], text=True).strip()

        reports = Path(session.create_tmp()).resolve() / "report"
        preload = [library(name), library("stdc++")]
        if name == "tsan":
            preload.append(str(reports.with_name("openmp.so")))
            session.run("c++", "-shared", "-fPIC", "tools/openmp_for_tsan.cpp", "-o", preload[-1], external=True)
        for old in reports.parent.glob("report.*"):
            old.unlink()
        # Into files, since the tests expect some ranks to die. Python and torch are not instrumented.
        options = f"log_path={reports}:detect_leaks=0:allocator_may_return_null=1:die_after_fork=0"
        options += ":ignore_noninstrumented_modules=1:report_thread_leaks=0" * (name == "tsan")
        variables = [f"LD_PRELOAD={' '.join(preload)}", f"{name.upper()}_OPTIONS={options}", "OMP_NUM_THREADS=2"]
        try:
            for package, paths in SANITIZED_TESTS.items():
                files = [f"packages/{package}/tests/{path}" for path in paths]
                # TSan before GCC 14 cannot start where addresses are as random as recent kernels make them.
                command = "setarch", "-R", "env", *variables, f"{session.bin}/pytest", "-q", "-k", "not nixl"
                session.run(*command, *files, *session.posargs, external=True)
        finally:
            if found := sorted(reports.parent.glob("report.*")):
                session.error(f"{len(found)} reports in {reports.parent}. The first:\n{found[0].read_text()[:4000]}")

    tests.__doc__ = f"The native code's tests, built with -fsanitize={SANITIZERS[name]}."
    # uv builds from one folder at a time, and gives up waiting before such a build has ended.
    nox.session(tests, name=name, allow_parallel=False)


for name in SANITIZERS:
    add_sanitizer_session(name)


@nox.session(python=["3.11", "3.12", "3.13"])
def wheels(session: nox.Session) -> None:
    """Build each package's sdist, and from that its wheel, into dist/. Then use each with only those below it."""
    python, dist = f"{session.bin}/python", Path("dist", str(session.python)).resolve()
    session.run("uv", "build", "--quiet", "--all-packages", "--clear", "--python", python, "-o", dist, external=True)
    session.run(
        "uv",
        "venv",
        "--quiet",
        "--clear",
        "--python",
        os.path.realpath(python),
        session.virtualenv.location,
        external=True,
    )
    with tempfile.TemporaryDirectory() as elsewhere:
        for package in PACKAGES:
            (wheel,) = dist.glob(f"{package.replace('-', '_')}-*.whl")
            install_from(session, f"{wheel}[torch]" if package == "fng" else str(wheel))
            scripts = re.findall(
                r"^```python\n(.*?)^```", Path("packages", package, "README.md").read_text(), re.S | re.M
            )
            Path(elsewhere, "example.py").write_text(scripts[0])
            ranks = re.match(r"# (torchrun --nproc-per-node \d+)", scripts[0])
            with session.chdir(elsewhere):
                session.run(*([*ranks[1].split(), "--standalone"] if ranks else ["python"]), "example.py", silent=True)
        with session.chdir(elsewhere):
            session.run("fluidic", "demo")


@nox.session(name="gpu-bundle", python=["3.11", "3.12", "3.13"])
def gpu_bundle(session: nox.Session) -> None:
    """Make dist/gpu-bundle.tar.gz, from which tools/test-gpu runs on a machine that has no network."""
    with tempfile.TemporaryDirectory() as folder:
        wanted = "--package", TOP, "--extra=peft", "--extra=serve", "--no-default-groups"
        listings = [
            session.run("uv", "export", "--quiet", "--no-hashes", "--no-editable", *each, *LEFT_TO_THE_HOST,
                        external=True, silent=True)
            for each in (wanted, ("--only-group=test", "--only-group=gpu"))
        ]  # fmt: skip
        Path(folder, "all.txt").write_text("".join(map(str, listings)))
        # uv's cached wheels outlive a change to a Python file.
        anew = [f"--reinstall-package={package}" for package in PACKAGES]
        install_from(session, "--no-deps", *anew, "--target", f"{folder}/site", "-r", f"{folder}/all.txt")
        for file in filter(os.path.exists, tracked_files("packages/*/src/*")):
            built = Path(folder, "site", file.partition("/src/")[2])
            if not built.exists() or built.read_bytes() != Path(file).read_bytes():
                session.error(f"The bundle does not have the present {file}. Run: uv cache clean")
        bundle = Path("dist/gpu-bundle.tar.gz")
        bundle.parent.mkdir(exist_ok=True)
        with tarfile.open(bundle, "w:gz", compresslevel=6, dereference=True) as archive:
            archive.add(f"{folder}/site", "gpu-bundle/site")
            for file in filter(os.path.exists, tracked_files()):
                archive.add(file, f"gpu-bundle/{file}")
    if (size := bundle.stat().st_size / 2**20) > BUNDLE_MIB:
        session.error(f"{bundle} takes {size:.0f} MiB, which is more than {BUNDLE_MIB}. Leave a library to the host.")
    session.log(f"{bundle} takes {size:.0f} MiB. Unpack it on the GPU's machine, and run gpu-bundle/tools/test-gpu.")


def install_from(session: nox.Session, *sources: str) -> None:
    """As a user would, but with the versions that CI tests."""
    session.run_install(
        "uv", "pip", "install", "--quiet", "--no-sources", "--python", f"{session.bin}/python", *sources, external=True
    )
