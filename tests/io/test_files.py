import errno
import json
import math
import stat
import sys
from pathlib import Path
from typing import Literal

import pytest

from freqseg import FreqsegError
from freqseg.io.files import read_json, read_text, read_toml, unescape_surrogates, write_atomically, write_csv
from freqseg.io.records import Record, read_record, write_record

LATIN_1_NAME = "M\udcfcller"


class ExampleRecord(Record):
    format_version: Literal[1] = 1
    paths: dict[str, Path]
    score: float | None = None


def test_failed_write_keeps_old_file_and_names_cause(tmp_path):
    path = tmp_path / "a.csv"
    write_csv(path, [{"case": "=1+1", "shift": -1.5}])
    with (
        pytest.raises(FreqsegError, match=r"a\.csv: No space.*Free"),
        write_atomically(path) as temporary_path,
    ):
        temporary_path.write_text("partial")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "case,shift\n'=1+1,-1.5\n"
    with pytest.raises(FreqsegError, match=r"b\.csv: .*\(.*a\.csv\)") as caught:
        write_csv(path / "b.csv", [])
    assert "space" not in str(caught.value)


@pytest.mark.parametrize("stem", ["a" * 251, "語" * 83])
def test_name_of_maximum_length_is_written(tmp_path, stem):
    write_csv(tmp_path / f"{stem}.csv", [{"a": 1}])
    assert [path.stem for path in tmp_path.iterdir()] == [stem]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permission bits")
@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_replaced_file_keeps_its_mode(tmp_path, mode):
    path = tmp_path / "a.csv"
    path.touch()
    path.chmod(mode)
    write_csv(path, [{"a": 1}])
    assert stat.S_IMODE(path.stat().st_mode) == mode and read_text(path) == "a\n1\n"


def test_non_utf8_names_round_trip_through_utf8_files(tmp_path):
    write_csv(tmp_path / "a.csv", [{"case": LATIN_1_NAME}])
    assert unescape_surrogates(read_text(tmp_path / "a.csv")).split() == ["case", LATIN_1_NAME]
    record = ExampleRecord(paths={LATIN_1_NAME: Path(LATIN_1_NAME), "é\\udcfc": Path("b")})
    write_record(tmp_path / "a.json", record)
    assert read_record(tmp_path / "a.json", ExampleRecord) == record


def test_record_with_nan_is_strict_json(tmp_path):
    write_record(tmp_path / "a.json", ExampleRecord(paths={}, score=math.nan))
    assert json.loads((tmp_path / "a.json").read_text())["score"] is None


@pytest.mark.parametrize(("read", "text"), [(read_json, '{"a": "é"}\r\n'), (read_toml, 'a = "é"\r\n')])
def test_windows_text_is_read_and_other_encodings_raise(tmp_path, read, text):
    path = tmp_path / "a"
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_bytes(text.encode(encoding))
        assert read(path) == {"a": "é"}
    for encoding in ("utf-16-le", "cp1252"):
        path.write_bytes(text.encode(encoding))
        with pytest.raises(FreqsegError, match="not UTF-8"):
            read(path)
