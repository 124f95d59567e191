import io

import openpyxl
import pandas as pd

from bpgpu.storage.table_writer import escape_controls, write_csv, write_workbook


def test_write_csv_escapes_formulas_but_not_numbers():
    file = io.StringIO()
    write_csv(pd.DataFrame({"=1+1": ["@a", "-2", 'x,"y"'], "n": [-1.5, None, 0.1]}), file)
    assert file.getvalue() == '\'=1+1,n\n\'@a,-1.5\n-2,\n"x,""y""",0.1\n'


def test_escape_controls_escapes_only_control_characters():
    assert escape_controls("é\x1b[2J\n<b>") == "é\\x1b[2J\\n<b>"


def test_write_workbook_stores_early_dates_as_text():
    days, file = pd.to_datetime(["1850-01-02", "1900-02-28", "1900-03-01"]), io.BytesIO()
    write_workbook([pd.DataFrame({"day": days})], file)
    actual = [cell.value for cell in openpyxl.load_workbook(file).active["A"][1:]]
    assert actual == ["1850-01-02 00:00:00", "1900-02-28 00:00:00", days[2]]
