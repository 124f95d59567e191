"""The HTML report, its plots, and its reconstructed training command."""

import shlex
import sys
from html.parser import HTMLParser
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import bpgpu
from bpgpu.report import plots
from bpgpu.report.command import format_training_command

SPECIAL_NAMES = ["<b>", "$x$", "=1+1", "*/", "\"q' &amp;", "温度é", "_\\$^$", "</svg><script>"]


class PageParser(HTMLParser):
    """Collects a report's tags, URLs, plot labels, and the text inside and outside its plots."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.plots, self.plot_text, self.body_text = set(), [], [], set(), ""
        self._in_plot = False
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        if tag == "figure":
            self.plots.append(dict(attributes)["aria-label"])
            self._in_plot = True

    def handle_endtag(self, tag):
        self._in_plot &= tag != "figure"

    def handle_data(self, data):
        if self._in_plot:
            self.plot_text.add(data)
        else:
            self.body_text += data


def draw_plot(plot, *arguments):
    ax = Figure().add_subplot()
    plot(ax, *arguments)
    return ax


def test_regression_report_has_all_plots_and_no_external_links(cli, train, frame, tmp_path):
    frame.loc[5, "y"] = np.nan
    train(frame)
    cli("report model.npz", tmp_path / "table.csv")
    page = PageParser(tmp_path / "report.html")
    assert page.plots == [
        *("Predictions against targets", "Residuals", "Error by epoch", "Learning rate by epoch"),
        *("Importance", *["Response curve"] * 3, "Network", "Unit contributions"),
    ]
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert f"{bpgpu.load('model.npz').evaluate(frame).model.targets['y'].rms:.6g}" in page.body_text
    assert "119 rows of table.csv" in page.body_text
    assert "--seed 0" in page.body_text


@pytest.mark.filterwarnings("error")
def test_report_escapes_column_and_class_names(small_config, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"$a$ <i>\x01": rng.normal(size=200)})
    frame["<u>"], frame["</title>"] = rng.choice(SPECIAL_NAMES, (2, 200))
    model = bpgpu.remove_connections(bpgpu.fit(frame, "</title>", **small_config), [(1, 1, 1)])
    bpgpu.write_report(model, frame, tmp_path / "page.html")
    page = PageParser(tmp_path / "page.html")
    assert not page.tags & {"b", "i", "u", "script"}
    assert page.plot_text >= {*SPECIAL_NAMES, "$a$ <i>\\x01", "<u>", "removed"}
    assert all(
        name in page.body_text for name in [*SPECIAL_NAMES, "A model of </title>", "no history"]
    )
    assert "Confusion matrix" in page.plots


def test_large_table_is_fully_scored_and_sampled_for_plots(small_config, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.random(1_000_000)})
    frame["y"] = frame.x + rng.normal(size=len(frame))
    bpgpu.write_report(bpgpu.fit(frame[:200], "y", **small_config), frame, tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 500_000
    assert "On 1,000,000 rows" in PageParser(tmp_path / "page.html").body_text


def test_report_size_is_bounded_for_wide_table_and_deep_network(small_config, tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((60, 306))).add_prefix("c")
    model = bpgpu.fit(frame, "1-6", **small_config | {"hidden": [20] * 8, "epochs": 3})
    bpgpu.write_report(model, frame, tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 3_000_000
    assert "c305" in PageParser(tmp_path / "page.html").body_text


def test_plot_data_match_model_and_analysis(frame, small_config):
    model = bpgpu.fit(frame, "y", **small_config)
    analysis, (member,) = bpgpu.analyse(model, frame), model.account.members
    training, validation, best = draw_plot(plots.plot_errors, model).lines
    assert best.get_xdata()[0] == member.kept_epoch
    assert training.get_ydata()[-1] < training.get_ydata()[0] / 5
    assert validation.get_ydata().min() == pytest.approx(
        model.account.stopping.targets["y"].rms, 0.05
    )
    rates = draw_plot(plots.plot_learn_rate, model).lines[0].get_ydata()
    np.testing.assert_array_equal(rates, member.history.learn_rate)
    y_true, y_pred = analysis.sample.frame.y, model.predict(analysis.sample)
    np.testing.assert_allclose(
        draw_plot(plots.plot_outputs, analysis, "y").lines[0].get_data(), [y_true, y_pred]
    )
    np.testing.assert_allclose(
        draw_plot(plots.plot_residuals, analysis).lines[0].get_ydata(), y_pred - y_true
    )
    ax = draw_plot(plots.plot_importance, analysis)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["p", "colour", "q"]
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(100)
    steps = draw_plot(plots.plot_node_shares, analysis).patches[0].get_data().values
    np.testing.assert_allclose(steps, 100 * analysis.node_shares[0][0])


def test_plot_network_draws_removed_connection(frame, small_config):
    model = bpgpu.remove_connections(bpgpu.fit(frame, "y", **small_config), [(1, 2, 8)])
    lines = {
        collection.get_label(): collection.get_segments()
        for collection in draw_plot(plots.plot_network, model).collections
    }
    np.testing.assert_allclose(lines["removed"], [[[0, 1.5 / 5], [1, 7.5 / 8]]])
    assert len(lines["positive"]) + len(lines["negative"]) == 47
    with pytest.raises(bpgpu.InputError, match="no history"):
        draw_plot(plots.plot_errors, model)


def test_plot_confusion_has_true_classes_on_y_axis(class_frame, small_config):
    model = bpgpu.fit(class_frame, "fruit", **small_config)
    pears = pd.DataFrame({"p": 0.9, "q": 0.0, "fruit": ["pear", "pear", "pear", "fig", "kiwi"]})
    ax = draw_plot(plots.plot_confusion, model.evaluate(pears).model)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["fig", "pear", "(unknown)"]
    assert {text.get_position(): text.get_text() for text in ax.texts} == {
        (1, 0): "1",
        (1, 1): "3",
        (1, 2): "1",
    }


@pytest.mark.parametrize(
    "options",
    [
        "-t y --weights w --members 2 --missing -200 --validation 0.2 --hold-out last",
        "-t y,q --classic --rule fastprop --input-scaling standard --hidden 4,3 --restarts 2",
        "-t fruit --inputs 1-3 --class-weights fig=2,pear=0.5 --hidden 0 --rule adam",
    ],
)
def test_training_command_reproduces_model(cli, train, frame, class_frame, options):
    train(
        frame.assign(fruit=class_frame.fruit, w=frame.p + 2).rename(columns={"p": "it's $p"}),
        f"{options} --epochs 9",
    )
    original = bpgpu.load("model.npz")
    cli(
        "train -o reproduced.npz table.csv",
        *shlex.split(" ".join(format_training_command(original)))[3:],
    )
    reproduced = bpgpu.load("reproduced.npz")
    assert reproduced.encoding == original.encoding
    assert bpgpu.list_connections(reproduced).equals(bpgpu.list_connections(original))


def test_report_flags_time_limited_run_as_not_reproducible(frame, small_config, tmp_path):
    model = bpgpu.fit(frame[["p", "y"]], "y", time_limit=1e-9, **small_config)
    bpgpu.write_report(model, frame, tmp_path / "page.html")
    body_text = PageParser(tmp_path / "page.html").body_text
    assert "stopped before completion" in body_text
    assert "reproduces the run" not in body_text


def test_report_command_rejects_invalid_input_and_missing_library(
    cli, train, frame, monkeypatch, tmp_path
):
    train(frame)
    assert "must differ from" in cli("report model.npz table.csv -o table.csv", status=1).err
    frame.drop(columns="y").to_csv("inputs.csv", index=False)
    assert "missing from inputs.csv: 'y'" in cli("report model.npz inputs.csv", status=1).err
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert 'pip install ".[report]"' in cli("report model.npz table.csv", status=1).err
    assert not (tmp_path / "report.html").exists()


def test_tick_labels_do_not_overlap_and_show_missing_marker(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {
            "region": rng.choice(["NA", "EU", "APAC"], 90),
            "kind": rng.choice(["WWWWWWWW", "MMMMMMMM", "WWWWWWWM", "WWWWMMMM"], 90),
            "income": rng.uniform(1e6, 9e6, 90),
        }
    )
    rows["price"] = rows.income + 1e5 * (rows.region == "NA")
    model, figures = bpgpu.fit(rows, "price", seed=0, hidden=4, members=1, epochs=30), []
    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))
    bpgpu.write_report(model, rows, tmp_path / "page.html")
    assert "NA (missing)" in PageParser(tmp_path / "page.html").plot_text
    for figure in figures:
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in figure.axes[0].get_xticklabels()]
        assert not any(left.overlaps(right) for left, right in pairwise(boxes))
