"""Every code block of the README and docs/ is run, or says what it needs.

A block that cannot run here begins with a comment that `pages.MARK` matches, and only has its
syntax checked. The others run in a scratch folder that has `examples/`, on CPU devices.
"""

import re
import shlex
import subprocess
import sys
import tomllib

import pages
import pytest
from commands import JAX_EP, run
from pages import ROOT, Block

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
BLOCKS = [block for page in PAGES for block in pages.blocks(page)]
WHOLE_PROGRAMS = {"docs/training.md", "docs/serving.md"}
RUN, NOT_CODE, ONLY_MARKED = {"python", "sh"}, {"text", "mermaid"}, {"yaml", "dockerfile"}


def unmarked(language):
    return [block for block in BLOCKS if block.language == language and not block.is_marked]


@pytest.fixture
def shell(tmp_path):
    """Runs a script in which `jax-ep` and `python` are those under test, installed or not."""
    (programs := tmp_path / "bin").mkdir()
    for name, command in {"jax-ep": JAX_EP, "python": JAX_EP[:1], "python3": JAX_EP[:1]}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
        (programs / name).chmod(0o755)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    enter = f'cd {shlex.quote(str(tmp_path))}; PATH="$PWD/bin:$PATH"\n'

    def shell(script, **options):
        on_cpu = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
        return run(["sh", "-euc", enter + script], **on_cpu | options)

    return shell


def check_form(block):
    if block.language not in RUN | NOT_CODE:
        assert block.language in ONLY_MARKED, f"{block}: unknown language {block.language!r}"
        assert block.is_marked, f"{block} is not run, so it must begin with `# Needs a cluster`"
    elif block.language == "python":
        block.compile()
    elif block.language == "sh":
        subprocess.run(["sh", "-n"], input=block.code, text=True, check=True)


def check_that_ci_runs(line):
    """`make` and `pip` run the tests or install what they test, so a test cannot run them."""
    ci = (ROOT / ".ci/run").read_text()
    match shlex.split(line, comments=True):
        case ["make", "demo"]:
            # Its environment is that of `make test`, and a test runs its script.
            recipe = re.search(r"^demo:.*\n(\t.*\n)+", (ROOT / "Makefile").read_text(), re.M)[0]
            script = re.search(r"examples/\w+\.py", recipe)[0]
            assert any(script in path.read_text() for path in ROOT.glob("tests/*/test_*.py"))
        case ["make", target] if re.search(rf"^ *(\w+=\S+ )*make {target}(\s|$)", ci, re.M):
            pass
        case ["pip", "install", what] if found := re.fullmatch(r"\.(?:\[(.+)\])?", what):
            # CI installs the checkout, but leaves out the extras, whose CUDA takes gigabytes.
            assert re.search(r"^ *\.ci/installs ", ci, re.M)
            assert re.search(r'pip install .*"\$root"', (ROOT / ".ci/installs").read_text())
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert set(re.findall(r"[\w-]+", found[1] or "")) <= {*project["optional-dependencies"]}
        case _:
            raise AssertionError(f"Neither a test nor .ci/run runs `{line.strip()}`")


def test_the_pages_are_found():
    assert set(pages.SURROUNDINGS) <= {block.page for block in unmarked("python")}


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_a_block_is_well_formed(block):
    check_form(block)


@pytest.mark.parametrize("page", sorted({block.page for block in unmarked("python")}))
def test_a_page_of_python_runs(shell, page):
    output = shell(shlex.join([sys.executable, pages.__file__, page]), JAX_NUM_CPU_DEVICES="8")
    if page in WHOLE_PROGRAMS:
        (shown,) = (block.code for block in unmarked("text") if block.page == page)
        assert numbers(output[output.index(shown[:7]) :]) == pytest.approx(numbers(shown), abs=0.03)


def numbers(text):
    return [float(number) for number in re.findall(r"\d+\.?\d*", text)]


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_one_command_prints_the_tables_of_timings(shell):
    def first_cells(text):
        return re.findall(r"^\| ([^|]+) \|", text, re.M)

    page = (ROOT / "docs/performance.md").read_text().partition("## `jax-ep bench`")[0]
    on_the_page = [cell for cell in first_cells(page) if not cell[0].isdigit()]  # Links need a GPU.
    command = shlex.quote(str(ROOT / "benchmarks/run.sh"))
    assert first_cells(shell(command, PYTHONPYCACHEPREFIX=sys.pycache_prefix or "")) == on_the_page


@pytest.mark.parametrize("block", unmarked("sh"), ids=str)
def test_a_shell_block_runs(shell, block):
    installs = re.compile(r"^[^#\n]*\b(?:make|pip3?) .*", re.M)
    for line in installs.findall(block.code):
        check_that_ci_runs(line)
    shell(installs.sub("", block.code), JAX_NUM_CPU_DEVICES="2")


@pytest.mark.parametrize(
    ("language", "code"),
    [("", "ls"), ("bash", "# Needs a GPU"), ("yaml", "a: 1"), ("python", "# Needs a GPU\n(")],
)
def test_a_block_that_nothing_would_check_fails(language, code):
    with pytest.raises((AssertionError, SyntaxError)):
        check_form(Block("page.md", 1, language, code))


@pytest.mark.parametrize("line", ["make tes", "make format", "pip install '.[cuda]'", "pip list"])
def test_a_command_that_ci_does_not_run_fails(line):
    with pytest.raises(AssertionError):
        check_that_ci_runs(line)


def test_a_failure_before_the_last_line_fails_a_shell_block(shell):
    assert shell("echo first\nfalse\necho last", status=1) == "first\n"


def test_nothing_recommends_a_mesh_that_refuses_two_hosts():
    """`jax.make_mesh` takes the devices of one slice, and each GPU host is a slice."""
    for pattern in ("README.md", "docs/*.md", "examples/**/*.py", "jax_ep/**/*.py"):
        assert not [path for path in ROOT.glob(pattern) if "jax.make_mesh(" in path.read_text()]
