"""All that `ReplyParser` makes of a text, in a form that can be compared."""

import ast

from fanjoin.planners.compiler.reply_parser import ReplyParser
from fanjoin.planners.language.statements import AnswerPiece, Expression

TOOL_NAMES = ("hits", "fetch", "summarise", "stock", "orders", "echo", "reorder", "mail.send-now")


class Screen:
    """What a reader of the streamed answer sees."""

    text = ""

    def answer_delta(self, text):
        self.text += text

    def answer_reset(self):
        self.text = ""


def read(text, size, *, is_planner):
    """Give what was found in chunks of `size`, and a summary of the reading."""
    known = () if is_planner else (1, 2, "pages")
    parser = ReplyParser(TOOL_NAMES, Screen(), 1 if is_planner else 3, known, is_planner=is_planner)
    found = [each for start in range(0, len(text), size) for each in parser.feed(text[start : start + size])]
    found += parser.close()
    summary = []
    for each in found:
        if isinstance(each, AnswerPiece) and isinstance(each.written, str):
            summary += each.written  # text is given as it arrives
        elif isinstance(each, AnswerPiece) and isinstance(each.written, ast.expr):
            summary.append(ast.dump(each.written))
        else:
            summary.append((repr(each), isinstance(each, Expression) and ast.dump(each.tree)))
    return found, (summary, parser.answer, parser.replans, parser.holds_writes, parser.ran_away, parser.text)
