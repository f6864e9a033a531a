import io
import json
import tarfile

import pytest

from ekiden.core.errors import EkidenError
from ekidenctl.load import sources
from ekidenctl.load.script import Run, Shape
from ekidenctl.load.traces import read_trace

AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.5000000,374,44\n2023-11-16 18:15:50,9,0\n"
)


def turn(t=0, tokens=130, ids=(1, 2), **fields):
    return {"t": t, "type": "n", "in": tokens, "out": 7, "hash_ids": ids} | fields


def weka(*requests):
    return json.dumps({"block_size": 64, "requests": requests}, indent=1)


def mooncake(**fields):
    return json.dumps({"timestamp": 0, "input_length": 600, "output_length": 5, "hash_ids": [0, 7]} | fields)


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / name)

    return read


def pack(path, files):
    with tarfile.open(path, "w:xz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


def test_weka_turns_keep_their_pauses_and_subagents(read):
    subagent = {"t": 30, "type": "subagent", "requests": [turn(t=1), turn(t=9, think_time=6)]}
    text = weka(turn(api_time=4), turn(20, 200, (1, 2, 9), think_time=15, api_time=2), subagent, turn(t=50))
    [(first, second, third)] = read("a.json", text).conversations
    assert first.shape == Shape(130, 7, (Run(128, 1),))
    assert second.shape == Shape(200, 7, (Run(128, 1), Run(192, 7)))
    assert [first.think_s, second.think_s, third.think_s] == [0, 15, 50 - 22]
    assert [[each.think_s for each in turns] for turns in second.subagents] == [[30 + 1 - 22, 6]]


def test_mooncake_requests_are_put_in_order(read):
    text = f"{mooncake(timestamp=1500)}\r\n\r\n{mooncake(input_length=9, hash_ids=[0])}\r\n"
    for name in ("a.jsonl", "a.json", "a"):
        requests = read(name, text).requests
        assert [(each.at_s, each.conversation) for each in requests] == [(0, None), (1.5, 7)]
        assert requests[1].shape == Shape(600, 5, (Run(512, 0), Run(600, 6)))


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.replace("\n", "\r\n"),
        "Monday's requests\n\n" + AZURE.replace(",", "; ").lower() + ";;\n",
        AZURE.replace(",", "\t").replace("374", "3.74E+02").replace("44", "44.0"),
    ],
)
def test_azure_tables_read_the_same_however_they_were_saved(read, text):
    first, second = read("a.csv", text).requests
    assert (first.shape, second.shape, second.at_s - first.at_s) == (Shape(374, 44), Shape(9, 1), 3.5)


def test_an_archive_reads_as_its_folder_does_and_is_not_extracted(tmp_path):
    files = {"b.json": weka(turn(tokens=140)), "a.json": weka(turn()), "._a.json": "junk", "README": "hi"}
    archive = pack(tmp_path / "t.tar.xz", files)
    packed = read_trace(archive)
    assert list(tmp_path.iterdir()) == [archive]
    (tmp_path / "t").mkdir()
    for name, text in files.items():
        (tmp_path / "t" / name).write_text(text)
    assert packed == read_trace(tmp_path / "t")
    assert [turns[0].shape.prompt_tokens for turns in packed.conversations] == [130, 140]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", f"{mooncake()}\n\n{mooncake()[:-9]}", r"a.jsonl, line 3: this is not valid JSON"),
        ("a.jsonl", f"{mooncake()}\n{mooncake(output_length=-1)}", "line 2: `output_length` must be"),
        ("a.jsonl", f"{mooncake()}\n{mooncake(timestamp='soon')}", "line 2: `timestamp` must be"),
        ("a.jsonl", f"{mooncake()}\n{mooncake(hash_ids=[0, 1, 2])}", "line 2: `hash_ids` has 3 ids"),
        ("a.jsonl", f"{mooncake()}\n7", "line 2: expected an object"),
        ("a.json", f"[{mooncake()}, {mooncake(hash_ids='ab')}]", "entry 2: `hash_ids` must be"),
        ("a.json", weka(turn()).replace('"out"', "out"), "a.json, line 8: this is not valid JSON"),
        ("a.json", weka(turn(), {"t": 1, "in": 5}), r"a.json, requests\[1\]: `out` is missing"),
        (
            "a.json",
            weka({"t": 1, "type": "subagent", "requests": [{}]}),
            r"requests\[0\], requests\[0\]: `t`",
        ),
        ("a.json", '{"name": 1}', "expected `requests`"),
        ("a.csv", AZURE.replace("374", "1.000"), "a.csv, line 2: ContextTokens .* '1.000'"),
        ("a.csv", AZURE.replace("374", "1,374"), "line 2: the header has 3 columns, but this row has 4"),
        ("a.csv", "title\n" + AZURE + "01/02/2024,1,1", "line 5: TIMESTAMP must look like"),
        ("a.csv", "a,b\n1,2", "line 1: expected JSON"),
        ("a.csv", AZURE.encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.csv", "", "holds no requests"),
        ("a.tar.xz", "junk", "not a tar archive"),
    ],
)
def test_a_malformed_trace_names_the_place(read, name, content, message):
    with pytest.raises(EkidenError, match=message):
        read(name, content)


def test_missing_mixed_and_cut_traces_are_refused(tmp_path):
    with pytest.raises(EkidenError, match="No such file"):
        read_trace(tmp_path / "none")
    archive = pack(tmp_path / "t.tar.xz", {"a.csv": AZURE, "b.jsonl": mooncake()})
    with pytest.raises(EkidenError, match=r"mixes .*a.csv \(Azure\) and .*b.jsonl \(Mooncake\)"):
        read_trace(archive)
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(EkidenError, match="cut short"):
        read_trace(archive)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_FILE_BYTES", 50), ("MAX_TOTAL_BYTES", 150), ("MAX_FILES", 1)]
)
def test_an_archive_past_a_limit_is_refused(tmp_path, monkeypatch, limit, value):
    archive = pack(tmp_path / "t.tar.xz", {"a.csv": AZURE, "b.csv": AZURE})
    assert len(read_trace(archive).requests) == 4
    monkeypatch.setattr(sources, limit, value)
    with pytest.raises(EkidenError, match="over the limit"):
        read_trace(archive)
