"""The manual's examples run, and its names exist. The tutorial has a test of its own."""

import pkgutil
import re
import shutil
from dataclasses import fields

import pytest
from typer.main import get_command

from bpgpu.cli import app
from bpgpu.config.declaration import get_declaration
from bpgpu.config.settings import ExecutionOptions, Recipe, SearchOptions, TrainingOptions
from bpgpu.data.options import ColumnOptions, ReadOptions

RELEASED_NAMES = """
    Accelerating Adam BpgpuError Checkpoint Classifier Constant Cosine FastProp HoldOut
    LearnRateControl Model Momentum Network Progress ReadOptions Regressor Result Rprop Split
    analyse cross_validate export_c export_onnx fit list_connections load prune read_table recall
    remove_connections restore_connections search train train_many write_report
    Model.evaluate Model.predict Model.predict_frame Model.predict_proba Model.save Model.spread
    backends.cuda.card.CARDS backends.cuda.design.Task
    backends.cuda.plans.candidates backends.cuda.plans.forced
    data.chunks.open_rows data.encoding.fit_encoding data.reading.read_table data.summary
    report.plots.plot_confusion report.plots.plot_curve report.plots.plot_errors
    report.plots.plot_importance report.plots.plot_learn_rate report.plots.plot_network
    report.plots.plot_node_shares report.plots.plot_outputs report.plots.plot_residuals
"""
OPTION = r"(?<![\w-])--[a-z][a-z-]*"


@pytest.fixture
def pages(repository_root):
    return {
        page.name: page.read_text("utf-8")
        for page in [repository_root / "README.md", *repository_root.glob("docs/*.md")]
    }


@pytest.fixture
def blocks(repository_root, tmp_path, monkeypatch):
    shutil.copytree(repository_root / "examples", tmp_path / "examples", copy_function=shutil.copy)
    monkeypatch.chdir(tmp_path)
    return lambda page: re.findall(
        r"^```(\w*)\n(.*?)^```$", (repository_root / page).read_text("utf-8"), re.M | re.S
    )


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/tables.md", "docs/training.md", "docs/trainer.md"]
)
def test_python_examples_run_and_print(blocks, page, capsys):
    namespace = {}
    for language, code in blocks(page):
        if language == "python":
            exec(code, namespace)
    assert capsys.readouterr().out


def test_pytorch_example_runs_and_prints(torch, blocks, capsys):
    test_python_examples_run_and_print(blocks, "docs/pytorch.md", capsys)


def test_training_page_commands_run(blocks, cli):
    lines = [
        line
        for language, code in blocks("docs/training.md")
        if not language
        for line in code.splitlines()
    ]
    for line in lines:
        assert "Saved" in cli(line.removeprefix("bpgpu "), "--epochs", 5).out
    assert len(lines) > 3


def test_link_targets_exist(repository_root):
    for page in [repository_root / "README.md", *repository_root.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)


def test_link_anchors_match_headings(pages):
    for name, text in pages.items():
        for page, anchor in re.findall(r"\]\((?:docs/)?([\w-]+\.md)?#([^)]+)\)", text):
            headings = re.findall(r"^#+ (.*)", pages[page or name].lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


@pytest.mark.parametrize(
    "group", [Recipe, ExecutionOptions, SearchOptions, ColumnOptions, ReadOptions]
)
def test_every_declared_option_is_in_the_manual(pages, group):
    documented = re.findall(OPTION, pages["training.md"] + pages["tables.md"])
    options = [item.name for item in fields(group) if get_declaration(item).metavar is not None]
    assert [name for name in options if "--" + name.replace("_", "-") not in documented] == []


def test_every_option_in_the_manual_exists(pages):
    parameters = [item for command in get_command(app).commands.values() for item in command.params]
    known = {"--help"}.union(*(item.opts + item.secondary_opts for item in parameters))
    for name in pages.keys() - {"benchmarks.md", "cuda.md"}:  # These two run other programs.
        text = re.sub(r"#SBATCH.*", "", pages[name])
        assert set(re.findall(OPTION, text)) - known == set(), name


def test_array_settings_table_is_complete(pages):
    table = pages["python.md"].partition("| setting | default |")[2].partition("\n\n")[0]
    documented = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", table, re.M)))
    declared = [
        item.name for group in (TrainingOptions, ExecutionOptions) for item in fields(group)
    ]
    assert sorted(documented) == sorted(
        [*declared, "pattern_weights", "target_jacobian", "jacobian_weight", "validation", "keep"]
    )


def test_tanh_is_documented_with_its_range(pages):
    for text in pages.values():
        for line in re.findall(r".*(?:`tanh`|^\| tanh ).*", text, re.M):
            assert "0 to 1" in line


def test_documented_and_released_names_resolve(pages):
    text = "\n".join(pages.values())
    names = re.findall(r"\bbpgpu(?:\.\w+)+", text)
    names += map(".".join, re.findall(r"from (bpgpu\S*) import (\w+)", text))
    for name in {*names, *(f"bpgpu.{item}" for item in RELEASED_NAMES.split())}:
        if name != "bpgpu.TorchModule":  # It needs PyTorch, and its page is run with that.
            assert pkgutil.resolve_name(name) is not None
