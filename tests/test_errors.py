"""Formatting of settings in error messages, in Python and in command-line syntax."""

import pytest

from bpgpu.errors import format_option, format_parameter, use_command_line_syntax


@pytest.mark.parametrize(
    ("name", "value", "expected_keyword", "expected_option"),
    [
        ("target_scaling", None, "target_scaling=", "--target-scaling"),
        ("target_scaling", "standard", "target_scaling='standard'", "--target-scaling standard"),
        ("validation", 0.2, "validation=0.2", "--validation 0.2"),
        ("hidden", 0, "hidden=0", "--hidden 0"),
        ("members", 1, "members=1", "--members 1"),
        ("header", True, "header=True", "--header"),
        ("header", False, "header=False", "--no-header"),
        ("group", "shop id", "group='shop id'", "--group 'shop id'"),
        ("group", "a\x1b[2J", r"group='a\x1b[2J'", r"--group 'a\x1b[2J'"),
    ],
)
def test_format_option_uses_caller_syntax(name, value, expected_keyword, expected_option):
    assert format_option(name, value) == expected_keyword
    with use_command_line_syntax():
        assert format_option(name, value) == expected_option


def test_python_syntax_is_restored_after_exception():
    with pytest.raises(SystemExit), use_command_line_syntax():
        raise SystemExit
    assert format_option("task", "regression") == "task='regression'"


def test_format_parameter_converts_only_options_on_command_line():
    assert format_parameter("batch_size") == "batch_size"
    with use_command_line_syntax(["--batch-size"]):
        assert format_parameter("batch_size") == "--batch-size"
        assert format_parameter("beta1") == "beta1"
