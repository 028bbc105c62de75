import pytest

from denoised.cli.eval.grading import answer_in, is_right
from denoised.cli.eval.summary import wilson_interval
from denoised.cli.examples import read_examples
from denoised.errors import StartupError

CSV = 'prompt,expected\n"Say ""hi"", Zoë",hi\n"Two\nlines",1.50\nOpen?,\n'
JSONL = (
    '{"prompt": "Say \\"hi\\", Zoë", "expected": ["hi"]}\n'
    '{"prompt": "Two\\nlines", "expected": 1.50}\n{"prompt": "Open?", "expected": null}\n'
)
SEMICOLONS = ' Question ;ANSWER;\n"Say ""hi"", Zoë";hi;\n;;\n"Two\nlines";1.50\nOpen?\n'
FORMS = {
    "plain.csv": CSV.encode(),
    "windows.csv": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": SEMICOLONS.replace(";", "\t").encode("utf-16"),
    "titled.csv": f"sep=;\nMy prompts;;\n\n{SEMICOLONS}".encode(),
    "excel.csv": CSV.replace("\n", "\r\n").encode("cp1252"),
    "fenced.csv": f"Here it is:\n\n```csv\n{CSV}```\n\nAsk, if you need more.\n".encode(),
    "fenced.jsonl": f"```json\n{JSONL}```\n".encode(),
    "plain.jsonl": JSONL.encode(),
    "powershell.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-16"),
    "array.json": f"[{JSONL.strip().replace(chr(10), ',')}]".encode(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_file_reads_the_same(tmp_path, name):
    (tmp_path / name).write_bytes(FORMS[name])
    assert [(each.prompt, each.expected) for each in read_examples(tmp_path / name)] == [
        ('Say "hi", Zoë', ("hi",)),
        ("Two\nlines", ("1.50",)),
        ("Open?", ()),
    ]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        (
            "a.csv",
            "prompt,answer\n日本の首都はどこですか,東京\n".encode("shift_jis"),
            "save it as UTF-8",
        ),
        ("a.csv", "prompt,answer\n中国的首都是哪里,北京\n".encode("gbk"), "save it as UTF-8"),
        ("a.csv", "prompt,answer\nСтолица России,Москва\n".encode("cp1251"), "save it as UTF-8"),  # noqa: RUF001
        ("a.csv", b"```\nprompt\na\n```\n```\nprompt\nb\n```\n", "a second code block"),
        ("a.csv", b"prompt\nOne\nWell, two\n", "line 3 has more cells"),
        ("a.csv", b'prompt\n"One\nTwo\n', "double quotes from line 2"),
        ("a.csv", b"text,label\nOne,1\n", "--prompt-column"),
        ("a.csv", b"prompt,answer\n,1\n", "line 2 has no prompt"),
        ("a.csv", b"prompt,input\na,b\n", "line 2 has prompt and input"),
        ("a.csv", b"prompt,Prompt\na,b\n", "twice"),
        ("a.csv", b"prompt\n", "no prompts"),
        ("a.xlsx", b"PK", "save it as CSV"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": }\n', "line 2 is not JSON"),
        ("a.jsonl", b'\n{"prompt": "a", "answer": {}}\n', "line 2: answer must be"),
    ],
)
def test_a_file_that_could_be_misread_names_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(StartupError, match=cause):
        read_examples(tmp_path / name)


@pytest.mark.parametrize(
    ("match", "expected", "right", "wrong"),
    [
        ("contains", "ice", "It is **Ice**.", "A nice price"),
        ("contains", "7", "It has 7.", "17, or 7.5, or 0.7"),
        ("contains", "东京", "首都是东京。", "首都是北京"),
        ("contains", "don\u2019t  go", "Don't\ngo", "Do go"),
        ("equals", "Paris", " paris.\n", "Paris, France"),
        ("number", "1234.5", "12 + 3 is $1,234.50.", "1234.5 or 3"),
        ("number", "-3", "It is \u22123", "5-3"),
        ("number", "1250", "$\\boxed{1{,}250}$", "1{,}25"),
        ("number", "1250000", "1\\,250\\,000", "1\\,250"),
        ("number", "1250", "1\u202f250", "1 250"),
        ("regex", "^(a|b)$", "B", "ab"),
    ],
)
def test_grading(match, expected, right, wrong):
    assert is_right(right, ["0.123", expected], match)
    assert not is_right(wrong, ["0.123", expected], match)


@pytest.mark.parametrize("prompt", ["1→2", "5\u22123=?", "Write:\n```\ncode\n```"])
def test_what_only_looks_like_another_encoding_or_a_fence_is_kept(tmp_path, prompt):
    (tmp_path / "a.csv").write_bytes(f'```\nprompt\n"{prompt}"\n```\n'.encode())
    assert [each.prompt for each in read_examples(tmp_path / "a.csv")] == [prompt]


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<|channel>thought\nParis?<channel|>Oslo", "Oslo"),
        ("<think>\nParis?</think>\n\nOslo", "Oslo"),
        ("Paris?</think>Oslo", "Oslo"),
        ("<think>\nParis", ""),
        ("Oslo", "Oslo"),
    ],
)
def test_a_thought_is_not_graded(reply, answer):
    assert answer_in(reply) == answer


def test_the_interval_is_wilsons():
    assert wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
