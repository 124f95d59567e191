"""Parsing preserves the values and types of column labels, categories, classes and dates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from bpgpu.data.dates import is_date_like, to_epoch_days
from bpgpu.data.table import join_targets, to_table
from bpgpu.errors import InputError

ROWS = np.random.default_rng(0).normal(size=(20, 3))


def build_table(cells, name="x"):
    return to_table({name: cells, "z": np.arange(len(cells)) % 7, "y": np.arange(len(cells))})


def round_trip_days(encoding, cells):
    column = encoding.inputs[0]
    samples = encoding.encode_inputs(build_table(cells), np.float64)
    return samples[:, 0] * column.scale + column.offset


@pytest.mark.parametrize("labels", [[450, 620, 700], [0, 1, 2], [2, 0, 1]])
def test_integer_column_labels_match_in_any_order(fit_table, labels):
    frame = pd.DataFrame(ROWS, columns=labels)
    encoding = fit_table(to_table(frame))
    expected = encoding.encode_inputs(ROWS[:, :2])
    for permuted in (frame, frame.iloc[:, ::-1], frame.iloc[:, [1, 0]], frame.sort_index(axis=1)):
        np.testing.assert_array_equal(encoding.encode_inputs(permuted), expected)
    with pytest.raises(InputError, match="columns are missing"):
        encoding.encode_inputs(frame.set_axis([7, 8, 9], axis=1))


def test_encoding_without_names_matches_by_position(fit_table):
    encoding, frame = fit_table(to_table(ROWS)), pd.DataFrame(ROWS[:, :2], columns=[620, 450])
    np.testing.assert_array_equal(encoding.encode_inputs(frame), encoding.encode_inputs(ROWS))


def test_selector_ambiguous_between_label_and_position_raises(fit_table, read_content):
    labeled_table = to_table(pd.DataFrame(ROWS, columns=[450, 620, 3]))
    assert labeled_table.select_columns([620, 3]) == ["620", "3"]
    for table in (to_table(pd.DataFrame(ROWS)), read_content("a,1,2\n1,2,3\n4,5,7\n", header=True)):
        for option in ("inputs", "drop", "categories"):
            for selector in (1, "1", "1-2"):
                with pytest.raises(
                    InputError, match=r"1 is ambiguous.* Use 'column 2' for the label"
                ):
                    fit_table(table, **{option: selector})
        assert fit_table(table, "column 3").find_target_columns(table) == table.names[2:]


def test_categories_are_independent_of_float_precision(fit_table):
    doses = np.array([0.1, 0.2, 1e-5] * 3)
    variants = [doses, doses.astype("f4"), doses.astype("f4").astype("f8"), doses.astype(str)]
    for training_values in variants:
        encoding = fit_table(build_table(training_values), categories="x")
        assert encoding.inputs[0].categories == ("0.1", "0.2", "1e-05")
        for values in variants:
            assert (
                encoding.encode_inputs(build_table(values))[:3, :3].tolist() == np.eye(3).tolist()
            )


CODES = pa.array([5, 7, 5, 7]).dictionary_encode()


@pytest.mark.parametrize(
    "codes", [CODES, pd.arrays.ArrowExtensionArray(CODES), pd.Categorical([5, 7, None, 7])]
)
def test_categorical_dtype_is_encoded_as_categories(fit_table, codes):
    assert fit_table(build_table(codes)).inputs[0].categories == ("5", "7")
    assert repr(fit_table(join_targets(ROWS[:4], codes)[0]).classes) == "(5, 7)"


@pytest.mark.parametrize(
    ("targets", "classes"),
    [
        ([2**63 + 1, 2**63 + 2, -1], (-1, 2**63 + 1, 2**63 + 2)),
        ([10**30, 10**30 + 1, None], (10**30, 10**30 + 1)),
        ([2**60, 2**60 + 1, None], (2**60, 2**60 + 1)),
        ([True, None, False], (False, True)),
        (pd.cut([1, 3, 9], [0, 2, 4]), ("(0, 2]", "(2, 4]")),
    ],
)
def test_class_values_and_types_are_preserved(fit_table, targets, classes):
    table = join_targets(ROWS[:3], targets)[0]
    encoding = fit_table(table, task="classification")
    assert repr(encoding.classes) == repr(classes)
    assert len(set(encoding.read_targets(table.take_rows([0])))) == 1


def test_codes_with_leading_zeros_are_labels(fit_table):
    text = "x,y\n" + "01271,007\n10115,12\n" * 5
    assert fit_table(text).inputs[0].categories == ("01271", "10115")
    assert fit_table(text).classes == ("007", "12")
    assert fit_table(text, task="regression").targets[0].max == 12
    assert fit_table(build_table([*map(str, range(500)), "007"])).inputs[0].kind == "number"


@pytest.mark.parametrize("name", ["x", "tank holds 5 litres"])
def test_column_name_does_not_affect_type_inference(fit_table, name):
    with pytest.raises(InputError, match="other decimal mark"):
        fit_table(build_table([f"{index},5" for index in range(50)], name))


DAILY = pd.date_range("2023-05-02", periods=400)
MONTHLY = pd.date_range("2001-01", periods=60, freq="MS")
QUARTERS = pd.period_range("2001", periods=40, freq="Q")
WEEKS = pd.period_range("2001", periods=40, freq="W")
BIRTHS = pd.date_range("1940-06-15", "2005", freq="401D")
TIMES = pd.date_range("1970-01-01 08:00", periods=120, freq="305s")


@pytest.mark.parametrize(
    ("timestamps", "date_format"),
    [
        *(
            (DAILY, date_format)
            for date_format in ("%d.%m.%y", "%d/%m/%y", "%m.%d.%Y", "%a, %d %b %Y", "%d%b%Y")
        ),
        *(
            (MONTHLY, date_format)
            for date_format in ("%b %Y", "%B %Y", "%Y-%m", "%m/%Y", "%d.%m.%Y")
        ),
        *((TIMES, date_format) for date_format in ("%H.%M.%S", "%I:%M:%S %p")),
        *(
            (DAILY, date_format)
            for date_format in ("%G-W%V-%u", "%GW%V%u", "%Y年%m月%d日", "%Y년 %m월 %d일")
        ),
        *(
            (DAILY, date_format)
            for date_format in ("%a %b %e %X %Y", "%a %b %d %X UTC %Y", "%d/%b/%Y:%X +0000")
        ),
        (DAILY + pd.Timedelta("15h"), DAILY.strftime("%Y-%m-%d 10:00:00 EST")),
        (DAILY + pd.Timedelta("7h"), DAILY.strftime("%Y-%m-%d 12:00 AM PDT")),
        (WEEKS.start_time, "%G-W%V"),
        (BIRTHS, "%m/%d/%y"),
        (BIRTHS[:20], "%d-%b-%y"),
        (pd.date_range("2024-01-15", periods=40, freq="200D"), "%m/%d/%y"),
        (DAILY + pd.Timedelta("18h"), "%d/%m/%Y %H.%M.%S"),
        (QUARTERS.start_time, QUARTERS),
        (WEEKS.start_time, WEEKS),
    ],
)
def test_date_parsing_matches_between_training_and_single_rows(fit_table, timestamps, date_format):
    cells = timestamps.strftime(date_format) if isinstance(date_format, str) else date_format
    encoding, days = fit_table(build_table(cells)), to_epoch_days(timestamps.to_numpy())
    assert is_date_like(str(cells[0]))
    assert (encoding.inputs[0].min, encoding.inputs[0].max) == (days[0], days[-1])
    for index in range(4):
        assert round_trip_days(encoding, cells[index : index + 1]) == pytest.approx(
            days[index], abs=1e-6
        )


@pytest.mark.parametrize(
    ("date_format", "order"), [("%y.%m.%d", "year-first"), ("%m.%d.%y", "month-first")]
)
def test_short_dates_require_and_store_date_order(fit_table, date_format, order):
    table = build_table(DAILY[:9].strftime(date_format))
    with pytest.raises(InputError, match="date_order="):
        fit_table(table)
    encoding = fit_table(replace(table, date_order=order))
    assert round_trip_days(encoding, DAILY[:1].strftime(date_format)) == pytest.approx(19479)


def test_monthly_dates_have_no_weekly_period(fit_table):
    for timestamps in (MONTHLY, MONTHLY - pd.Timedelta("1D")):
        assert fit_table(build_table(timestamps)).inputs[0].periods == (365.2425,)


def test_times_and_durations_are_parsed(fit_table):
    hours = fit_table(build_table([f"{hour:02}:00" for hour in range(1, 25)]))
    assert "Input 'x': times from 01:00:00 to 24:00:00" in hours.describe()
    durations = pd.to_timedelta(np.arange(-3, 30) * 7001, unit="s")
    assert fit_table(build_table(durations.astype(str))) == fit_table(build_table(durations))
    assert fit_table(build_table(["1h 30m", "PT2H", "2 days"])).inputs[0].min == 5400
    assert fit_table(build_table(["1 day, 0:00:01", "2:00:00", "3:00:00"])).inputs[0].max == 86_401
    with pytest.raises(InputError, match="'3 days' in row 51"):
        fit_table(build_table([*map(str, range(50)), "3 days"]))
    assert not any(map(is_date_like, ["10.10.10.11", "1.10.12", "12.30", ""]))


def test_mixed_aware_and_naive_timestamps_raise(fit_table):
    aware = DAILY.tz_localize("Asia/Kolkata")
    variants = [aware, aware.tz_convert("UTC"), aware.astype(object), aware.astype(str)]
    variants += [
        aware.strftime("%d %b %Y %H:%M %z"),
        pd.arrays.ArrowExtensionArray(pa.array(aware)),
    ]
    for variant in variants:
        encoding = fit_table(build_table(variant))
        expected = 19479 - 5.5 / 24 + np.arange(400)
        np.testing.assert_allclose(round_trip_days(encoding, aware), expected)
        with pytest.raises(InputError, match="has no time zone"):
            round_trip_days(encoding, DAILY)
        with pytest.raises(InputError, match="has a time zone"):
            round_trip_days(fit_table(build_table(DAILY)), variant)
    with pytest.raises(InputError, match="has no time zone"):
        fit_table(build_table([aware[0], DAILY[1]]))


@pytest.mark.parametrize("name", ["date", "Date serial", "date_id", "OrderDateID", "ID day"])
def test_date_serial_numbers_are_not_excluded_as_ids(fit_table, name):
    rows = "".join(f"{45000 + index},{index},{index % 5},{index % 7}\n" for index in range(40))
    encoding = fit_table(f"{name},candidate_id,x,y\n{rows}")
    assert [column.name for column in encoding.inputs] == [name, "x"]


def test_excel_month_strings_are_parsed_as_dates(fit_table):
    months = pd.date_range("1998-01-01", periods=60, freq="MS")
    column = fit_table(build_table(list(months.strftime("%b-%y")))).inputs[0]
    assert column.kind == "date"
    assert [column.min, column.max] == to_epoch_days(months.to_numpy()[[0, -1]]).tolist()
