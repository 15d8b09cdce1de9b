import bz2
import csv
import gzip
import io
import itertools
import json
import lzma
from pathlib import Path
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
import xopen
from helpers import ROOT, ok, prose, refused, run
from hypothesis import given
from hypothesis import strategies as st

from steadygpt.data.readers import Reader
from steadygpt.errors import BadInput

TEXTS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff") | st.sampled_from('\n\n ",;\t'))
DOCUMENTS = st.lists(TEXTS.filter(str.strip), min_size=1, max_size=8)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
PACKERS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": xopen.zstd.compress}
LINES = prose(60).splitlines()


def read(name, **options):
    documents, text = [], ""
    for span in Reader(**options).spans(Path(name)):
        text += span.text
        if not span.continues:
            documents, text = [*documents, text], ""
    return documents


def save(name, text, encoding="utf-8", newline="\n"):
    data = text.replace("\n", newline).encode(encoding)
    Path(name).write_bytes(gzip.compress(data) if name.lower().endswith(".gz") else data)
    return name


def prepared(name, *flags):
    folder = Path(ok("prepare", f"--dataset={name}", *flags).json["folder"])
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != "meta.json"}


@given(st.text("ab é\n", max_size=60), ENCODINGS, st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 70))
def test_text_splits_as_a_plain_split_does_whatever_the_chunks(text, encoding, newline, chunk):
    save("a.txt.gz", text, encoding, newline)
    paragraphs = [[]]
    for line in text.split("\n"):
        paragraphs[-1].append(line) if line.strip() else paragraphs.append([])
    with mock.patch("steadygpt.data.readers.CHUNK", chunk):
        assert read("a.txt.gz", documents="file") == [text] * bool(text.strip())
        assert read("a.txt.gz", documents="line") == [line for line in text.split("\n") if line.strip()]
        assert read("a.txt.gz", documents="paragraph") == ["\n".join(lines) for lines in paragraphs if lines]


@given(DOCUMENTS, ENCODINGS, st.booleans(), st.integers(1, 50))
def test_json_round_trips(documents, encoding, escaped, chunk):
    records = [{"id": i, "Text": text} for i, text in enumerate(documents)]
    lines = "\n\n".join(json.dumps(record, ensure_ascii=escaped) for record in records)
    with mock.patch("steadygpt.data.record_files.CHUNK", chunk):
        assert read(save("a.jsonl", lines, encoding, "\r\n")) == documents
        for top in (records, documents, {"data": records}):
            assert read(save("a.JSON", json.dumps(top, indent=1, ensure_ascii=escaped), encoding)) == documents


@given(DOCUMENTS, ENCODINGS, st.sampled_from(",;\t"), st.sampled_from(["", "My notes\n\n"]))
def test_tables_round_trip(documents, encoding, delimiter, title):
    table = io.StringIO()
    csv.writer(table, delimiter=delimiter, lineterminator="\n").writerows([("id", "TEXT"), (), *enumerate(documents)])
    assert read(save("a.csv", title + table.getvalue(), encoding, "\r\n")) == documents


@given(DOCUMENTS)
def test_parquet_round_trips(documents):
    pyarrow.parquet.write_table(
        pyarrow.table({"n": range(len(documents)), "verse": documents, "text": documents}), "a.parquet"
    )
    assert read("a.parquet") == read("a.parquet", text_key="Verse") == documents


def test_every_format_gives_the_same_tokens():
    clean = prepared(save("clean.txt", "\n".join(LINES)), "--documents=line")
    for name, text, encoding, flags in [
        ("Mes notés.TXT", "\n\n".join(LINES) + "\n", "utf-16", ["--documents=paragraph"]),
        ("unmarked.txt", "\n".join(LINES), "utf-16-le", ["--documents=line"]),
        ("old.txt", "\n".join(LINES), "cp1252", ["--documents=line", "--encoding=cp1252"]),
        ("a.jsonl.GZ", "\n".join(json.dumps({"id": 1, "verse": line}) for line in LINES), "utf-8-sig", []),
        ("a.CSV", "Export of 1 May;;\n;;\nId;Text;Year\n" + "".join(f"1;{x};2\n;;\n" for x in LINES), "utf-8-sig", []),
        ("a.tsv", "a\tb\n" + "".join(f"x\t{line}\n" for line in LINES), "utf-16", ["--text_key=B"]),
    ]:
        assert prepared(save(name, text, encoding, "\r\n"), *flags) == clean, name


@pytest.mark.parametrize("kind", PACKERS)
def test_compressed_files_open_by_their_content_whatever_their_names(kind):
    records = "".join(json.dumps({"text": line}) + "\n" for line in LINES).encode()
    in_two_parts = PACKERS[kind](records[:500]) + PACKERS[kind](records[500:])
    for name, content in {f"a.jsonl.{kind}": in_two_parts, "b.jsonl": in_two_parts, f"c.jsonl.{kind}": records}.items():
        Path(name).write_bytes(content)
        assert read(name) == LINES


@given(st.lists(st.sampled_from(["a", "<", " ", "\n", "<|endoftext|>", "\n<|endoftext|>\n"])), st.integers(1, 40))
def test_end_of_text_markers_end_documents_whatever_the_chunks(parts, chunk):
    expected = [part.split() for part in "".join(parts).split("<|endoftext|>") if part.strip()]
    whole = read(save("a.txt", "".join(parts)), special_tokens=True)
    with mock.patch("steadygpt.data.readers.CHUNK", chunk):
        assert read("a.txt", special_tokens=True) == whole and [part.split() for part in whole] == expected


@given(
    st.lists(
        st.lists(st.sampled_from(["text", "prompt", "body", "7", "a few words here"]), min_size=2, max_size=2),
        min_size=3,
    ),
    st.sampled_from(["", "Export\n", "Export,,,\n,,,\n", "a,b,c,d.\n\n", "sep=,\n"]),
    st.sampled_from(["id", ""]),
)
def test_the_header_is_found_whatever_words_the_rows_hold(cells, title, index):
    posts = [f"this is post number {i}." for i in range(len(cells))]
    table = "".join(f"{i},{a},{b},{post}\n" for i, ((a, b), post) in enumerate(zip(cells, posts, strict=True)))
    assert read(save("a.csv", f"{title}{index},kind,note,story\n{table}")) == posts
    with pytest.raises(BadInput, match="which row is the header"):
        read(save("a.csv", table))


@pytest.mark.parametrize(
    ("table", "texts"),
    [
        ("text\nyes, it is\nno; never\nmaybe", ["yes, it is", "no; never", "maybe"]),
        ("My notes\n\ntext\nIt rained.\nIt snowed.", ["It rained.", "It snowed."]),
        ("My notes\ntext\nIt rained.\nIt snowed.", ["It rained.", "It snowed."]),
        ("sep=,\npost\nIt rained.\nIt snowed.", ["It rained.", "It snowed."]),
        ("kind,post\n\ntext,Oh no\ntext,It rained.\ntext,It snowed.", ["Oh no", "It rained.", "It snowed."]),
        ("Preis, EUR;text\n1,5;It rained.\n2,5;It snowed.", ["It rained.", "It snowed."]),
        ("Sheet,Posts\nid,text\n1,It rained.\n2,It snowed.", ["It rained.", "It snowed."]),
        ("Exported on Monday, 3 March\nid,post\n1,It rained.\n2,It snowed.", ["It rained.", "It snowed."]),
        ('id, text\n1, "Well, it rained."\n2, "Oh, it snowed."', ["Well, it rained.", "Oh, it snowed."]),
        ("text\nIt rained; so we left.\nIt snowed; so we hid.", ["It rained; so we left.", "It snowed; so we hid."]),
        ("#,Lyrics\n1,It rained.\n2,It snowed.", ["It rained.", "It snowed."]),
        ("Timestamp,How was the day?\n2024-01-02,It rained.\n2024-01-03,It snowed.", ["It rained.", "It snowed."]),
        ("Review Text\n\nIt rained.\n\nIt snowed.", ["It rained.", "It snowed."]),
        ("id;Text;Preis\n1;Ja, gut;1,5\n2;Nein, nie;2,5", ["Ja, gut", "Nein, nie"]),
        ("text,note\nIt rained.\nIt snowed.\nIt thawed.,late", ["It rained.", "It snowed.", "It thawed."]),
        ("id,name\n1,emma\n2,olivia", ["emma", "olivia"]),
        ("编号,内容\n1,山远雪行云。\n2,静听雪山听。", ["山远雪行云。", "静听雪山听。"]),
    ],
)
def test_tables_of_other_shapes(table, texts):
    assert read(save("a.csv", table)) == texts
    if "text" in table.split("\n")[0].lower().split(",")[:1]:
        assert read("a.csv", text_key="text") == texts


@pytest.mark.parametrize(
    "table",
    [
        "name\nemma\nolivia",
        "# Made: today\npost\nIt rained.\nIt snowed.",
        "What did you like?,And not?\nThe long walks.,The rain.",
    ],
)
def test_a_key_settles_a_header_that_looks_like_the_data(table):
    rows = [line.split(",") for line in table.split("\n") if line[0] != "#"]
    with pytest.raises(BadInput, match="--text_key"):
        read(save("a.csv", table))
    assert read("a.csv", text_key=rows[0][0]) == [row[0] for row in rows[1:]]


@pytest.mark.parametrize("kind", [*PACKERS, "parquet"])
def test_a_file_that_expands_beyond_the_limit_is_refused(kind, monkeypatch):
    monkeypatch.setattr("steadygpt.data.opening.FREE_BYTES", 100_000)
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.table({"text": ["a" * 1000] * 3000}), "a.jsonl.parquet")
    else:
        Path(f"a.jsonl.{kind}").write_bytes(PACKERS[kind](b'{"text": "aaaa"}\n' * 300_000))
    assert "expands to over 200 times" in refused("prepare", f"--dataset=a.jsonl.{kind}")


@pytest.mark.parametrize("depth", [60, 70, 900, 5000])
@pytest.mark.parametrize("place", ["field", "arguments"])
def test_nesting_is_read_or_refused_by_the_limit(depth, place):
    nest = "[" * depth + "]" * depth
    extra = f'"x": {nest}' if place == "field" else f'"tool_calls": [{{"arguments": "{nest}"}}]'
    save("a.jsonl", f'{{"messages": [{{"role": "assistant", "content": "b", {extra}}}]}}')
    if depth == 60:
        assert read("a.jsonl") == ["### Assistant\nb"]
    else:
        with pytest.raises(BadInput, match="a.jsonl, line 1: .*(nested over 64 deep|must be JSON)"):
            read("a.jsonl")


def test_a_byte_order_mark_outranks_the_named_encoding():
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(save("a.txt", "café", encoding), encoding="cp1252") == ["café"]


def test_a_stray_zero_doesnt_make_a_text_binary():
    assert Reader().readable([Path(save("a.txt", "one\0\ntwo"))]) and read("a.txt") == ["one\0\ntwo"]


def test_the_locale_changes_nothing():
    clean = prepared(save("é.txt", prose()))
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = run(ROOT / "data/prepare.py", "--dataset=é.txt", "--data_dir=other", env=ascii_locale)
    assert result.status == 0, result.err
    assert next(Path("other").rglob("train.bin")).read_bytes() == clean["train.bin"]


def test_a_folder_skips_and_counts_what_isnt_text():
    Path("notes/deep").mkdir(parents=True)
    for i, line in enumerate(LINES):
        save(f"notes/deep/{i:02}.md", line)
    clean = prepared("notes/**/*.md")
    Path("notes/.DS_Store").write_text("hidden")
    Path("notes/photo.png").write_bytes(b"\x89PNG\r\n" + bytes(range(256)))
    Path("notes/archive.tar").write_bytes(b"a name" + bytes(99))
    Path("notes/empty.txt").touch()
    said = ok("prepare", "--dataset=notes").err
    assert "left out: photo.png, .DS_Store" in said and "binary files skipped: 1" in said
    assert prepared("notes") == clean


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b"one\ntwo\ncaf\xe9\n", ["a.txt, line 3", "--encoding"]),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n{"text": "c"}', ["a.jsonl, line 3", "broken JSON"]),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', ["line 2", "no field text"]),
        ("a.jsonl", b'{"id": 1}\n{"id": 2, "text": "b"}', ["line 1", "no field text", "--text_key"]),
        ("a.jsonl", b'{"response": "a"}\n{"prompt": "b", "response": "c"}', ["line 1", "no field prompt"]),
        ("a.jsonl", b'{"left": "a", "right": "b"}', ["left, right", "--text_key"]),
        ("a.jsonl", b'{"messages": [{"role": "pirate", "content": "a"}]}', ["line 1", "role of"]),
        ("a.json", b'[{"text": "a"},', ["never closed"]),
        ("a.json", b"[" * 100_000, ["nested"]),
        ("a.csv", b"id,text\n1,a\n2,b,c\n3,d", ["a.csv, line 3", "quotes"]),
        ("a.parquet", b"PAR1 and no more", ["not a whole Parquet"]),
        *[(f"a.txt.{kind}", pack(prose().encode())[:-20], ["Can't read"]) for kind, pack in PACKERS.items()],
        ("a.csv", b"text,id,Text\na,1,b", ["two columns called text"]),
        ("a.pdf", b"%PDF-1.7", ["not text"]),
    ],
    ids=itertools.count(),
)
def test_a_broken_file_is_named_with_its_line_and_the_fix(name, content, said):
    Path(name).write_bytes(content)
    message = refused("prepare", f"--dataset={name}")
    assert all(part in message for part in said), message
    assert not list(Path("data").rglob("*.bin"))


def test_a_record_past_the_limit_is_refused(monkeypatch):
    for limit in ("record_files.MAX_RECORD", "record_files.CHUNK", "tables.MAX_RECORD"):
        monkeypatch.setattr(f"steadygpt.data.{limit}", 1000)
    for name, text in [("a.jsonl", json.dumps({"text": "a" * 5000})), ("a.csv", "id,text\n1," + "a" * 5000)]:
        with pytest.raises(BadInput, match="a record may hold"):
            read(save(name, text))
