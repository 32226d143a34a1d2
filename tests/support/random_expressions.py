"""Random lines of Python over three tools: `rows()`, and `look(value)` and `put(value)`, which give it back.

Where a plan and Python spell a thing differently, a mark stands for both.
"""

import re

ROWS = [{"name": "b a", "n": 2, "tags": ["x", "Y"]}, {"name": "c", "n": -1.5, "tags": []}]

# A capital is a part of that kind: Number, Text, Boolean, Row, and Lists of numbers, Words or rows (Q).
# A small letter is a new variable of that kind, and `k` is the number that a `key` is given.
_ATOMS = {
    "N": ["0", "1", "2", "3", "-2", "7", "2.5", "10"],
    "T": ['"a"', "'b c'", '""', '" Ab,c "', '"12"', '"é"'],
    "B": ["True", "False", "None"],
    "L": ["[1, 2, 3]", "[4, 0]", "[2]", "[]", "⟨5, 1⟩"],
    "W": ['["b", "a"]', '["Cc", "", "d"]'],
    "Q": ["rows()"],
    "R": ["rows()[0]", "rows()[-1]"],
}
_FORMS = {
    "N": """@N + @N; @N - @N; @N * @N; @N / @N; @N // @N; @N % @N; -@N; +@N; len(@L); len(@T); sum(@L)
        sum(@L, @N); sum(⟦@N for @n in @L⟧); min(@L); max(@N, @N); min(@L, key=lambda @k: @N); abs(@N)
        max(@L, key=abs); round(@N); round(@N, 1); int(@N); int("12"); float(@N); @L[0]; @L[-1]; @L[@N]
        @R.n; @R["n"]; @R.get("m", @N); {"a": @N, "b": @N}["a"]; max(@L, key=put); len(@R)""",
    "T": """@T + @T; @T * 2; @T.upper(); @T.lower(); @T.strip(); @T.strip(@T); @T.join(@W); str(@N); str(@L)
        str(@B); str(@R); @T[1:]; @T[::-1]; @T[0]; @W[0]; @R.name; max(@W, key=len); min(@W)
        f"<{@N}>"; f'{@N:.2f} {@L}'; f"{@N:>5,}{{}}"; f'''{@T!r} and {@T:^7}'''""",
    "B": """@N < @N; @N >= @N; @N == @N; @T != @T; @T <= @T; @L == @L; @L > @L; @N < @N <= @N; @N in @L
        @T in @T; @T not in @W; @T in @R; not @B; not @L; @B is None; @N is not None; any(@L); @R == @R
        all(⟦@B for @n in @L⟧); @T.startswith(@T); @T.endswith(@T); @R in @Q""",
    "L": """[@N, @N]; [@N,⏎@N, @N]; ⟨@N, @N⟩; @L + @L; @L * 2; @L[1:]; @L[:2]; @L[:1]; @L[::-1]
        @L[:@N]; sorted(@L)
        sorted(@L, reverse=True); sorted(@L, key=lambda @k: @N, reverse=True); [@N for @n in @L]
        [@N for @n in @L if @B]; [@N for @n in @L⏎for @n in @L if @B if @B]; [@N for @r in @Q]
        [@N for @n, @t in zip(@L, @W)]; [look(@N) for @n in @L]; [put(@N) for @n in @L if @B]""",
    "W": """[@T, @T]; @T.split(); @T.split(","); @T.split(" ", 1); sorted(@W); @R.tags
        [@T for @t in @W if @B]
        [@T for @t in @T]; [@T for @r in @Q for @t in @W]; sorted(@R.keys()); [@T for @t, _ in @R.items()]
        [str(each) for each in @R.values()]""",
    "Q": "[@R, @R]; sorted(@Q, key=lambda row: row.n); [@R for @r in @Q if @B]; @Q[::-1]",
    "R": "@Q[0]; max(@Q, key=lambda row: look(row.n))",
}
_ANY_KIND = ["@X if @B else @X", "@X or @X", "@X and @X", "look(@X)", "look(@X)", "look(value=@X)", "put(@X)"]
_SLOT = re.compile(r"@[A-Za-z]")


def as_plan(text):
    return text.translate(str.maketrans({"⟦": "(", "⟧": ")", "⟨": "(", "⟩": ")", "⏎": "\n    "}))


def as_python(text):
    """A generator and a tuple are lists, and `$1` is `line1`."""
    return text.translate(str.maketrans({"⟦": "[", "⟧": "]", "⟨": "[", "⟩": "]", "⏎": " ", "$": "line"}))


def draw_lines(random):
    lines, names = [], []
    for number in range(1, random.randint(2, 5)):
        kind = random.choice("NTBLLLWQ")
        text = _draw(random, kind, random.randint(1, 4), names, is_top=True)
        lines.append(text if re.search(r"\$|look\(|put\(|rows\(", text) else f"look({text})")
        names.append((f"${number}", kind))
    return lines


def _draw(random, kind, depth, names, *, is_top=False):
    if random.random() < 0.01 and kind not in "RQ":  # so that some lines fail
        kind = random.choice("NBL")
    known = [name for name, its_kind in names if its_kind == kind]
    if not depth or (not is_top and random.random() < 0.2):
        atom = random.choice(known if known and random.random() < 0.7 else _ATOMS[kind])
        return f"({atom})" if atom[0] in "-0123456789" else atom
    forms = _ANY_KIND if random.random() < 0.3 else re.split(r"; |\n +", _FORMS[kind])
    form = random.choice(forms).replace("@X", f"@{kind}")
    text = _fill(random, form, depth - 1, names)
    return (
        text if is_top or ((form[0] in "[⟨" or form[:2].isalpha()) and "not" not in form[:3]) else f"({text})"
    )


def _fill(random, form, depth, names):
    if form[0] == "f" and form[1] in "\"'":  # before 3.12, Python takes no quotes within a field
        return _SLOT.sub(lambda slot: _without_quotes(random, slot[0][1], depth, names), form)
    slots, parts, scope = [slot[1] for slot in _SLOT.findall(form)], {}, list(names)
    # A loop's source cannot see its variable, and the element that is written first sees them all.
    is_loop, waiting = " for @" in form, []
    for at in [*range(is_loop, len(slots)), *[0] * is_loop]:
        if slots[at].isupper():
            parts[at] = _draw(random, slots[at], depth, scope)
            if "zip" not in form or slots[at] == "W":
                scope, waiting = scope + waiting, []
        else:
            parts[at] = name = f"v{len(scope) + len(waiting)}"
            (scope if slots[at] == "k" else waiting).append((name, slots[at].replace("k", "n").upper()))
    filled = iter(parts[at] for at in range(len(slots)))
    return _SLOT.sub(lambda _: next(filled), form)


def _without_quotes(random, kind, depth, names):
    text = _draw(random, kind, depth, names)
    if re.search("[\"'⏎]", text):
        return "str(1)" if kind == "T" else random.choice(_ATOMS[kind])
    return text
