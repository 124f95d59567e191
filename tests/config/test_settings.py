"""Each interface exposes all settings, and errors map other libraries' names to bpgpu's."""

from dataclasses import fields

import pytest
from typer.main import get_command

import bpgpu
from bpgpu.cli import app
from bpgpu.config.declaration import SETTING_SYNONYMS, get_declaration
from bpgpu.config.settings import ExecutionOptions, Recipe, SearchOptions
from bpgpu.data.options import ColumnOptions, ReadOptions

TABLE = {"x": [1.0, 2.0, 4.0], "y": [2.0, 1.0, 3.0]}
SYNONYMS = [
    ("activation", "transfer"),
    ("lr", "learn_rate"),
    ("learning_rate", "learn_rate"),
    ("optimizer", "rule"),
    ("regularization", "weight_decay"),
    ("early_stopping", "patience"),
    ("max_iter", "epochs"),
    ("n_jobs", "threads"),
]
TABLE_SYNONYMS = [*SYNONYMS, ("hidden_layer_sizes", "hidden"), ("n_estimators", "members")]


@pytest.mark.parametrize(
    "group", [Recipe, ExecutionOptions, SearchOptions, ColumnOptions, ReadOptions]
)
def test_train_command_exposes_each_setting_with_help(group):
    exposed = {item.name: item for item in get_command(app).commands["train"].params}
    for item in fields(group):
        if get_declaration(item).metavar is not None:
            assert exposed[item.name].help == get_declaration(item).help
        elif item.name not in exposed:
            assert item.name in ("communicator", "callback")


@pytest.mark.parametrize("estimator_class", [bpgpu.Regressor, bpgpu.Classifier])
def test_estimators_expose_each_setting(estimator_class):
    declared = {
        item.name for group in (Recipe, ColumnOptions, ExecutionOptions) for item in fields(group)
    }
    fit_only = {"task", "communicator", "callback", "checkpoint", "resume"}
    renamed = {"seed": "random_state", "class_weights": "class_weight"}
    exposed = set(estimator_class().get_params()) - {"verbose"}
    assert exposed == {renamed.get(name, name) for name in declared - fit_only}


@pytest.mark.parametrize(("synonym", "setting_name"), TABLE_SYNONYMS)
def test_table_api_synonym_error_names_setting(synonym, setting_name, cli):
    with pytest.raises(bpgpu.InputError, match=f"'{synonym}'.* it is '{setting_name}'"):
        bpgpu.fit(TABLE, "y", **{synonym: 1})
    for estimator_class in bpgpu.Regressor, bpgpu.Classifier:
        with pytest.raises(bpgpu.InputError, match=f"'{synonym}'.* it is '{setting_name}'"):
            estimator_class(**{synonym: 1})
    for argument in f"--{synonym} 1", f"--{synonym}=1":
        stderr = cli(f"train data.csv {argument}".replace("_", "-"), status=2).err
        assert f"option is --{setting_name.replace('_', '-')}." in stderr


@pytest.mark.parametrize(
    ("synonym", "setting_name"),
    [*SYNONYMS, ("learn_rate", "learn_rate"), ("sample_weight", "pattern_weights")],
)
def test_array_api_synonym_error_names_setting(synonym, setting_name, samples):
    with pytest.raises(bpgpu.InputError, match=f"'{synonym}'.* (it is|use) .*'{setting_name}'"):
        bpgpu.train(bpgpu.Network([3, 2]), *samples, **{synonym: 1})


@pytest.mark.parametrize(("synonym", "setting_name"), [*SYNONYMS[:2], ("random_state", "seed")])
def test_network_synonym_error_names_setting(synonym, setting_name):
    with pytest.raises(bpgpu.InputError, match=f"'{synonym}'.* (it is|use) .*'{setting_name}'"):
        bpgpu.Network([3, 2], **{synonym: 1})


@pytest.mark.parametrize(
    ("name", "expected"), [("seed", "random_state"), ("class_weights", "class_weight")]
)
def test_estimator_error_names_sklearn_parameter(name, expected):
    with pytest.raises(bpgpu.InputError, match=f"it is '{expected}'"):
        bpgpu.Classifier(**{name: 1})


def test_synonyms_do_not_shadow_cli_options():
    commands = get_command(app).commands.values()
    options = {flag for command in commands for item in command.params for flag in item.opts}
    rejected = {
        "--" + synonym.replace("_", "-") for synonym in " ".join(SETTING_SYNONYMS.values()).split()
    }
    assert not options & rejected
