"""Question files as people save them, and the marking of answers."""

import json

import pytest

from fanjoin.bench import FollowUp, read_questions
from fanjoin.bench.questions.marking import ambiguities, is_right
from fanjoin.bench.questions.numbers import currencies
from fanjoin.bench.questions.question import Question
from support import REPOSITORY
from support.data import PUBLIC, public

ASKED = ["Is Tromsø, or Oslo, larger?", "What is 6 times 7?"]
ANSWERED = list(zip(ASKED, ["Oslo", "42"], strict=True))
UNANSWERED = [(text, None) for text in ASKED]

CSV = 'question,answer\n"Is Tromsø, or Oslo, larger?",Oslo\nWhat is 6 times 7?,42\n'
SEMICOLONS = "Question;Answer\nIs Tromsø, or Oslo, larger?;Oslo\nWhat is 6 times 7?;42\n"
RECORDS = [{"question": ASKED[0], "answer": "Oslo"}, {"Question": ASKED[1], "Expected Answer": 42}]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TEXT = "\n".join(ASKED)

FILES = {
    "plain.csv": (CSV, ANSWERED),
    "semicolons.CSV": (SEMICOLONS, ANSWERED),
    "tabs.tsv": (SEMICOLONS.replace(";", "\t"), ANSWERED),
    "unicode-text.txt": (SEMICOLONS.replace(";", "\t"), ANSWERED),
    "sep.csv": (f"sep=;\n{SEMICOLONS}", ANSWERED),
    "title.csv": (f'Our "best, so far\n\n{CSV}', ANSWERED),
    "title-like-a-header.csv": (f"Questions;\n;\n{SEMICOLONS}", ANSWERED),
    "blank-rows.csv": (f"\n{CSV}".replace("\n", "\n,\n  \n"), ANSWERED),
    "spaces.csv": (CSV.replace(",O", ", O").replace("question,answer", " QUESTION , Answer "), ANSWERED),
    "empty-columns.csv": (CSV.replace("\n", ",,\n"), ANSWERED),
    "other-columns.csv": (f"A;id;Gold;Prompt\n1;2;Oslo;{ASKED[0]}\n3;4;42;{ASKED[1]}", ANSWERED),
    "joined.csv": (f"{CSV}\ufeff{CSV}", ANSWERED * 2),
    "one-column.csv": (f"question\n{TEXT}", UNANSWERED),
    "one-quoted-column.csv": (f'Questions\nquestion\n"{ASKED[0]}"\n{ASKED[1]}', UNANSWERED),
    "no-header.csv": (CSV.partition("\n")[2], ANSWERED),
    "no-header-one-column.csv": (TEXT, UNANSWERED),
    "two-lines.csv": (
        'question,answer\n"Which?\n""A"" or B",\nWhy?',
        [('Which?\n"A" or B', None), ("Why?", None)],
    ),
    "plain.jsonl": (JSONL, ANSWERED),
    "untidy.jsonl": ("// ours\n" + JSONL.replace("\n", ",\n\n"), ANSWERED),
    "pasted.jsonl": (f"```json\n{JSONL}```\n", ANSWERED),
    "misnamed.txt": (JSONL, ANSWERED),
    "list.json": (json.dumps(RECORDS, indent=4), ANSWERED),
    "wrapped.json": (json.dumps({"name": "ours", "questions": RECORDS}), ANSWERED),
    "strings.json": (json.dumps(ASKED), UNANSWERED),
    "answers.jsonl": (
        '{"q": "a?", "a": 1.50}\n{"q": "b?", "a": ["x", "y"]}\n{"q": "c?", "a": false}\n{"q": "d?"}',
        [("a?", "1.50"), ("b?", ("x", "y")), ("c?", "False"), ("d?", None)],
    ),
    "plain.txt": (TEXT, UNANSWERED),
    "untidy": (f"# Ours\nQuestions:\n\n {ASKED[0]} \n\n{ASKED[1]}\n\x1a", UNANSWERED),
    "odd.txt": (
        '"Hamlet" is by?\n#1 of\u20281999?\nQuestion, or not?',
        [('"Hamlet" is by?', None), ("#1 of\u20281999?", None), ("Question, or not?", None)],
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_however_it_was_saved(name, tmp_path):
    text, expected = FILES[name]
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
        assert read_questions(tmp_path / name) == expected


TURNS = [("a", "A?"), ("A", "B?"), ("", "C?"), ("", "D?"), (7, "E?"), (7, "F?"), (7, "G?")]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "conversation,question\n" + "".join(f"{name},{text}\n" for name, text in TURNS)),
        ("a.txt", "Question;Conversation ID\n" + "".join(f"{text};{name}\n" for name, text in TURNS)),
        ("a.jsonl", "\n".join(json.dumps({"conversation": name, "question": text}) for name, text in TURNS)),
        (
            "a.json",
            '[{"conversation": "a", "questions": ["A?", "B?"]}, "C?", "D?",'
            ' {"conversation": 7, "questions": ["E?", {"question": "F?"}, "G?"]}]',
        ),
    ],
)
def test_later_turns_of_a_conversation_are_follow_ups(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    questions = read_questions(tmp_path / name)
    assert questions == [(text, None) for _, text in TURNS]
    assert [each.text for each in questions if isinstance(each, FollowUp)] == ["B?", "F?", "G?"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "\nFrage;Antwort\nWer?;Ich", "line 2: there is no header"),
        ("a.csv", 'question,answer\n"A\nB?",x\nOslo, or Lima?,Lima', "line 4: this row has more cells"),
        ("a.csv", "question,answer,,\nOslo, or Lima?,Lima,,", "line 2: this row has more cells"),
        ("a.csv", "Title\nquestion,answer\n,Lima", "line 3: this row has nothing under 'question'"),
        ("a.csv", 'question,answer\nA?,x\n"B?,y\nC?,z', "line 3: a cell that opens with a quote"),
        ("a.csv", "question,Answer,answer\nA?,x,y", "line 1: two columns are named 'Answer'"),
        ("a.csv", "conversation,question\n1,A?\n2,B?\n1,C?", "line 4: the conversation '1' began earlier"),
        ("a.csv", "conversation,question\n1,A?\n,B?", "line 3: it is unclear whether this continues"),
        ("a.csv", "question,answer\n", "holds no questions"),
        ("a.csv", "", "holds no questions"),
        ("a.csv", "question\nOslo?\nTromsø?".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.xlsx", b"PK\3\4\0\0", "CSV UTF-8"),
        (
            "a.jsonl",
            '{"question": "A?"}\n\n{"question": "B?"\n{"question": "C?"}',
            "line 3: this is not JSON",
        ),
        ("a.jsonl", '{"question": "A?"}\n{"text": "B?"}', 'line 2: there is no "question"'),
        ("a.jsonl", '{"question": "A?"}\n7', 'line 2: there is no "question"'),
        ("a.jsonl", '{"question": "A?", "answer": {"x": 1}}', "line 1: an answer is text"),
        ("a.jsonl", '["A?", "x"]\n["B?", "y"]', "line 2: more follows the list"),
        ("a.json", '[\n{"question": "A?"},\n{"question": " "}\n]', 'line 3: there is no "question"'),
        ("a.json", '[\n{"question": "A?"},', "line 2: the file ends"),
        pytest.param("a.json", "[" * 100_000, "line 1: this is nested too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_by_its_line(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    with pytest.raises(ValueError, match=message):
        read_questions(tmp_path / name)


@pytest.mark.parametrize("name", ["hotpotqa_comparison", "movie_recommendations", "parallelqa"])
def test_the_paper_s_sets_are_read_and_their_answers_are_marked_right(name, tmp_path):
    rows = public(f"llmcompiler_benchmarks/{name}.jsonl")
    (published := tmp_path / f"{name}.json").write_text(json.dumps(rows, indent=4))
    questions = read_questions(PUBLIC / "llmcompiler_benchmarks" / f"{name}.jsonl")
    assert (
        questions == read_questions(published) == [(r["question"].strip(), r["answer"].strip()) for r in rows]
    )
    assert [each for each in questions if not is_right(each, each.answer)] == []
    assert [each for each in questions if is_right(each, "I cannot say.")] == []


@pytest.mark.parametrize(
    ("asked", "expected", "right", "wrong"),
    [
        ("Capital?", "Bogotá", ["It is **bogota**."], ["Bogotano", ""]),
        ("Band?", "The Who", ["who"], ["The Whole"]),
        ("Same?", "no", ["No, they differ.", "The answer is no", False], ["Yes, no doubt.", "I do not know"]),
        ("Is Oslo or Lima larger?", "Lima", ["Lima is larger than Oslo."], ["Oslo is larger than Lima."]),
        ("Oslo or Lima?", "Lima", ["The larger is Lima."], ["Oslo is larger than Lima."]),
        (
            "Oslo or Lima?",
            "Lima",
            ["Between Oslo and Lima, Lima is larger.", "Of Lima and Oslo, the first."],
            ["Between Lima and Oslo, Oslo is larger."],
        ),
        (
            "Oslo or Lima?",
            "Lima",
            ["Oslo has 1 and Lima 9, so Lima is.", "Oslo: 1. Lima: 9. Lima.", "Lima, by 9 to 1. So there."],
            ["Lima has 9 and Oslo 1, so Oslo is."],
        ),
        ("Like Alien?\nFargo\nHeat", "Fargo", ["Alien is odd, so the answer is Fargo."], ["Heat, not Fargo"]),
        ("6 times 7?", "42", ["6 times 7 is 42.", 42.0, "42.3"], ["420", "-42", "4.2", "B42", "1, 42 or 3"]),
        ("How many?", "5931.80", ["5,931.8 m", "$5931.801"], ["5931", "5931.9"]),
        ("How many?", "3,5", ["3.5"], ["35"]),
        ("What is 1 times 5?", "5", ["1 times 5 is 5"], ["1"]),
        ("How many?", "1.05E+08", ["104,736,200"], ["1.05"]),
        ("Which option?", "A", ["(a)"], ["A cat"]),
        ("Which language?", "C++", ["It is C++."], ["C", "C#"]),
        ("首都?", "东京", ["首都是东京。"], ["京都"]),
        ("Where?", ("USA", "United States"), ["the United States", "USA"], ["United Kingdom"]),
    ],
)
def test_marking(asked, expected, right, wrong):
    assert [each for each in right + wrong if is_right(Question(asked, expected), each)] == right


SPELLINGS = {
    "34200000": [
        *(f"34{gap}200{gap}000" for gap in ".,'’ʼ_ \xa0\u2007\u2009\u202f\u3000"),
        *("3,42,00,000", "Rs.3,42,00,000", "₹ ३,४२,००,०००", "٣٤٬٢٠٠٬٠٠٠", "３４，２００，０００円"),
        *("34.200.000,00 €", "34.200.000,-", "34200000.", "+34 200 000", "3,4200000E+07"),
    ],
    "1234.75": [
        *("1 234,75", "1.234,75", "1,234.75", "1'234.75", "1’234,75", "1234,75", "1\u202f234.75", "١٢٣٤٫٧٥"),
        *("US$1,234.75", "CHF 1'234.75", "R$ 1.234,75", "1 234,75 zł", "1 234,75 Kč", "EUR1.234,75"),
    ],
    "-1234.5": ["−1 234,5", "–1.234,5", "-$1,234.5", "$-1,234.5", "-€ 1.234,5", "\u200e-1234,5", "－1234.5"],
    "12.5": ["12,5 %", "12.5%", "%12,5", "12,5\xa0％", "١٢٫٥٪"],
    "0.125": ["0,125", ".125", "1,25e-1"],
    "123456789": ["1,2345,6789", "12,34,56,789"],
}


@pytest.mark.parametrize("value", SPELLINGS)
def test_a_number_is_the_same_in_every_spelling_and_differs_from_its_parts(value):
    spellings = [value, *SPELLINGS[value]]
    others = ["34", "200", "34.2", "1", "234.75", "75", "125", "5", "12", str(-float(value))]
    for expected in spellings:
        question = Question("How much?", expected)
        replies = [value, expected] if currencies(expected) else spellings
        assert [each for each in replies if not is_right(question, f"It comes to {each} in all.")] == []
        assert [each for each in others if is_right(question, each)] == []
        assert list(ambiguities(question, expected)) == []
    for other in set(others) - {"12"}:  # to which 12.5 rounds
        assert [each for each in spellings if is_right(Question("How much?", other), each)] == []


@pytest.mark.parametrize(
    ("expected", "right", "wrong"),
    [
        ("1.234", ["1234", "1.234", "1,234", "1.2341"], ["1.3", "12340"]),
        ("1,234", ["1234", "1.234", "1 234"], ["234"]),
        ("1234", ["1,234", "1.234"], [1.234, "1.2340"]),
        ("1.234e0", ["1.234", "1,234", 1.234], ["1234"]),
        ("2", ["2.400"], ["2,400"]),
        ("1.5", ["1,5", "1.500"], ["1,500"]),
        ("3,14", ["3,142", "3.142"], ["3142"]),
        ("($1,234.50)", ["-1234.5", "(1,234.50)"], ["1234"]),
        ("1.234,50- €", ["-1234.5", "It is 1.234,50- €."], ["1234.5", "1.234,50-1.300,00"]),
        ("1990-", ["1990-", "since 1990"], ["1991-"]),
        ("(3,4)", ["(3, 4)", "(3,4)"], ["3.41"]),
        ("3.4", ["3,4", "(3,4 %)"], ["[3,4]", "(3,4)"]),
        ("20", ["10%–20%", "10€-20€", "`5`20"], ["–20%"]),
        ("100 EUR", ["100", "€100", "EUR100, or $100"], ["100 USD", "$100"]),
        ("USD 5,5 million", ["USD 5.5 million"], ["EUR 5.5 million"]),
        ("A-01", ["a-01"], ["A-1"]),
        ("200 km", ["It is 200 km."], ["34.200 km", "1 200 km", "0,200 km"]),
        ("Python 3", ["Python 3.11"], ["Python 2"]),
        ("18+", ["It is 18+."], ["18"]),
        ("3", ["1,2,3", "2–3", "3, 100"], ["3 100", "3,100"]),
        ("300", ["In 2020 300 came.", "5\n300"], ["5 300"]),
        ("1 234,75 km", ["1,234.75 km", "It is 1234,75 KM."], ["1234.75 m", "234.75 km"]),
        ("Python 3.10", ["python 3.10"], ["Python 3.1"]),
        ("12.05.2020", ["On 12.05.2020."], ["12.05"]),
    ],
)
def test_marking_numbers_that_could_be_misread(expected, right, wrong):
    assert [each for each in right + wrong if is_right(Question("?", expected), each)] == right


def test_a_number_with_two_readings_is_named_unless_json_settles_it(tmp_path):
    answers = ['"1.234"', "1.234", '"1,234 km"', "1234"]
    (path := tmp_path / "a.jsonl").write_text("\n".join(f'{{"q": "?", "a": {each}}}' for each in answers))
    questions = read_questions(path)
    assert [list(ambiguities(each, "1.234")) for each in questions] == [
        ["the expected 1.234 may be 1.234 or 1234"],
        [],
        ["the expected 1,234 may be 1.234 or 1234"],
        ["a reply's 1.234 may be 1.234 or 1234"],
    ]
    assert [is_right(each, "1234 km") for each in questions] == [True, False, True, True]


def test_a_reply_that_is_right_only_with_a_decimal_comma_is_named():
    assert list(ambiguities(Question("?", "12,5"), "12,500")) == ["a reply's 12,500 may be 12.500 or 12500"]
    assert list(ambiguities(Question("?", "12,5"), "12.500")) == []


def test_a_tolerance_widens_numbers():
    question = Question("How deep?", "200")
    assert [is_right(question, each, tolerance=0.1) for each in ("179", "181 m", "221")] == [
        False,
        True,
        False,
    ]


def test_the_held_out_questions_can_be_marked():
    questions = read_questions(REPOSITORY / "bench" / "cases" / "places.jsonl")
    answers = [each.answer if isinstance(each.answer, str) else each.answer[0] for each in questions]
    # Counts, so that a failure does not show the questions to someone who is tuning prompts.
    right = sum(map(is_right, questions, (f"I looked it up, and it is {each}." for each in answers)))
    guessed = sum(is_right(each, "I cannot say.") for each in questions)
    assert (right, guessed) == (30, 0)
