"""The user's data, as people save it."""

import itertools

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import nbtools as nb
from nbtools.data import datasets
from nbtools.data.datasets import load_dataset, read_dataset

pytestmark = pytest.mark.quick

TEXTS, LABELS = ["Good; really, good", 'The café said "no"', "Two\nlines", "NA"], ["pos", "neg", "pos", "neg"]
CLEAN = 'text,label\n"Good; really, good",pos\n"The café said ""no""",neg\n"Two\nlines",pos\nNA,neg\n'


def load_examples(data, kind):
    return load_dataset(data, kind).examples


def write(folder, name, content, encoding="utf-8"):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return folder / name


def write_image(folder, name):
    Image.new("L", (4, 4)).save(write(folder, name, b""), "PNG")
    return folder / name


def build_table(header, row, newline="\n"):
    quoted = ['"{}"'.format(text.replace('"', '""')) for text in TEXTS]
    rows = (row.format(n=n, text=text, label=label) for n, (text, label) in enumerate(zip(quoted, LABELS, strict=True)))
    return "\n".join([header, *rows]).replace("\n", newline)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_file_has_an_example_on_each_line(tmp_path, encoding, newline):
    file = write(tmp_path, "a.TXT", newline.join(["", "Un café", " ", "日本語 ", ""]), encoding)
    assert read_dataset(file) == (["Un café", "日本語"], None)


def test_one_huge_paragraph_stays_whole(tmp_path):
    text = "word " * 50_000 + "end"
    assert read_dataset(write(tmp_path, "a.txt", text)).examples == [text]
    assert read_dataset(write(tmp_path, "a.csv", f"text,label\n{text},1")) == ([text], ["1"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + build_table("Text;Label", "{text};{label}", "\r\n")),
        ("a.csv", "sep=;\n" + build_table("label;sentence", "{label};{text}")),
        ("a.csv", "My reviews,\n,\n" + CLEAN + ",\n\n"),
        ("a.csv", build_table(",review,sentiment,date", "{n},{text},{label},2024")),
        ("a.csv", build_table("Nr;Klasse;Satz;", "{n};{label};{text};")),
        ("a.csv", build_table("text, label", "{text}, {label}")),
        ("a.tsv", build_table("idx\tsentence\tlabel", "{n}\t{text}\t{label}").encode("utf-16")),
    ],
)
def test_a_table_reads_like_the_clean_one(tmp_path, name, content):
    assert read_dataset(write(tmp_path, name, content), "text") == (TEXTS, LABELS)


def test_a_label_that_is_also_a_columns_name_does_not_make_its_row_the_header(tmp_path):
    table = write(tmp_path, "a.csv", "Satz,Art\nGo,order\nWhy,question\nStop,order\nWho,question\n")
    assert read_dataset(table) == (["Go", "Why", "Stop", "Who"], ["order", "question"] * 2)


def test_json_lines_unquoted_tsv_and_named_columns(tmp_path):
    assert read_dataset(write(tmp_path, "a.jsonl", '{"text": "a", "label": 1}\n\n')) == (["a"], ["1"])
    assert read_dataset(write(tmp_path, "a.tsv", 'sentence\tlabel\n"So" what\t0\n')) == (['"So" what'], ["0"])
    table = write(tmp_path, "a.csv", "en,de,fr\none,eins,un\n")
    assert read_dataset(table, input_column="EN", label_column="fr") == (["one"], ["un"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", " \n\n", "is empty"),
        ("a.txt", "Un café noir".encode("cp1252"), "Save it with the encoding UTF-8"),
        ("a.txt", "One".encode("utf-16-le"), "Save it with the encoding UTF-8"),
        ("a.xlsx", b"PK", "Save it as text or CSV"),
        ("a.csv", "", "no rows"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\na,1\nb, c,0\n", "Line 3 .* has 3 cells"),
        ("a.csv", 'text,label\n"a,1\nb,0\n', "Line 2 .* stray quote"),
        ("a.csv", "text,label\na,1\n,0\n", "Line 3 .* nothing under 'text'"),
        ("a.csv", CLEAN.partition("\n")[2], "Make the first row a header"),
        ("a.csv", "a.png,cat\nb.png,dog\n", "seems to have no header"),
        ("a.csv", "Why,question\nGo,order\nWho,question\n", "seems to have no header"),
        ("a.csv", "good,2\n" + "bad,0\nfine,1\n" * 3, "seems to have no header"),
        ("a.csv", CLEAN.encode("cp1252"), "in Excel, as 'CSV UTF-8'"),
        ("a.csv", "question,sentence,label\na,b,1\n", "not clear which column"),
        ("a.csv", "text,label,label\na,1,2\n", "several columns"),
        ("a.jsonl", "[1]", "Line 1 .* not a JSON object"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with pytest.raises(nb.Error, match=message):
        read_dataset(write(tmp_path, name, content), "text")


def test_a_folder_has_its_subfolders_as_labels_and_skips_what_systems_leave(tmp_path):
    files = [write_image(tmp_path, name) for name in ("cat/a.PNG", "cat/b.jpeg", "dog/c.JPG")]
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._a.PNG", "__MACOSX/dog/c.JPG", ".cache/d.png", "README.txt"):
        write(tmp_path, name, b"junk")
    (tmp_path / "dog/loop").symlink_to(tmp_path)
    assert load_dataset(tmp_path, "image") == (files, ["cat", "cat", "dog"])
    assert load_dataset(tmp_path / "cat", "image") == (files[:2], None)
    with pytest.raises(nb.Error, match="holds images, and this model takes text"):
        load_examples(tmp_path, "text")
    write(tmp_path, "dog/e.heic", b"junk")
    with pytest.raises(nb.Error, match=r"e\.heic cannot be read"):
        load_examples(tmp_path, "image")


def test_a_table_of_paths_starts_from_its_own_folder(tmp_path):
    soundfile.write(file := write(tmp_path, "clips/a.wav", b""), np.zeros(80), 8000)
    table = write(tmp_path, "metadata.csv", "sentence,path\nHello,clips\\a.wav\n")
    assert load_dataset(table, "audio") == load_dataset(tmp_path, "audio") == ([file], ["Hello"])
    file.unlink()
    with pytest.raises(nb.Error, match=r"There is no file .*a\.wav"):
        load_examples(table, "audio")


def test_any_iterable_becomes_a_list():
    chat = [{"role": "user", "content": "Hi"}]
    for data in (("a", "b"), iter("ab"), np.array(["a", "b"]), {0: "a", 1: "b"}.values()):
        assert [(type(each), each) for each in load_examples(data, "text")] == [(str, "a"), (str, "b")]
    assert load_examples(chat, "text") == load_examples([chat], "text") == [chat]
    assert len(load_examples(torch.zeros(3, 8, 8, 3), "image")) == len(load_examples(np.zeros((3, 80)), "audio")) == 3


@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (iter([]), "text", "data is empty"),
        (None, "text", "must be a list"),
        ("One long text. " * 100, "text", "pass texts in a list"),
        (["a", float("nan")], "text", "Example 1 of data is nan"),
        (["a", " "], "text", "Example 1 of data is an empty text"),
        ([{"text": "a", "label": 1}], "text", "Pass one column"),
        ([Image.new("L", (4, 4))], "text", "is an image"),
        (["A sentence."], "image", "is a text"),
        ([np.zeros(80)], "image", "is a recording"),
        (["a"], None, "dicts of arrays"),
        (itertools.repeat("a"), "text", "over 100 examples"),
    ],
)
def test_data_that_does_not_fit_says_why(data, kind, message, monkeypatch):
    monkeypatch.setattr(datasets, "MAX_EXAMPLES", 100)
    with pytest.raises(nb.Error, match=message):
        load_examples(data, kind)
