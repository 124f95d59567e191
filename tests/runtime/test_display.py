from xml.etree import ElementTree

import pytest

import bpgpu

NAME = "<img src=x> $a$ & \\(b\\)"
FAST_SETTINGS = {"epochs": 2, "members": 1, "seed": 0}


def extract_cells(result):
    page = ElementTree.fromstring(f"<div>{result._repr_html_()}</div>")
    assert not page.findall(".//img")
    return ["".join(cell.itertext()) for cell in page.iter("td")]


@pytest.mark.parametrize("has_classes", [False, True])
def test_html_repr_is_truncated_and_escaped(has_classes, frame):
    target = (frame.y > frame.y.median()).map({True: NAME, False: "no"}) if has_classes else frame.y
    extra_columns = {f"{NAME}{index}": frame.p + index for index in range(40)}
    rows = frame.drop(columns=["y", "p"]).assign(**extra_columns, **{NAME: target})
    model = bpgpu.fit(rows, NAME, **FAST_SETTINGS)
    evaluation, analysis = model.evaluate(rows), bpgpu.analyse(model, rows)
    trials = bpgpu.search(rows, NAME, [2, (3, 2)], folds=2, **FAST_SETTINGS)
    for result in model, evaluation, evaluation.model, analysis, trials, trials[0]:
        assert len(repr(result)) < 400
        assert 0 < len(extract_cells(result)) < 60
    assert NAME in extract_cells(model)
    assert NAME in extract_cells(evaluation.model)
    assert extract_cells(analysis)[0] == analysis.importance.ranking[0]
    assert extract_cells(analysis)[-1] == "and 30 more"
    assert isinstance(trials, list)
    assert extract_cells(trials)[2] == f"{trials[0].loss:.4g}"
