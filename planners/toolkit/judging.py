"""What a judging model replies, read as leniently as is safe. The rest is sent back for repair."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, WithJsonSchema, model_validator

from fanjoin.kernel.models.output import PLAIN_REQUEST
from fanjoin.planners.language.stray_calls import tries_to_call
from fanjoin.planners.toolkit.extraction import extract_answer

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_OUT_OF_TEN = re.compile(r"(?<!\s)\s*+(?:/|out of)\s*+10\b")  # tried once for each run of spaces
_OTHER_SCALE = re.compile(r"\s*(?:/|out of|%)")
_LEADING = re.compile(r"[\s*#]*(\d+(?:\.\d+)?)[.*]*[ \t]*(?:\n|\Z)")
_LABELLED = re.compile(
    r"(?i)\b(?P<final>final )?(?:score|rating|choice)\b\W{0,8}(?:is\W{1,4})?(?P<number>\d+(?:\.\d+)?)"
)
_YES_OR_NO = re.compile(
    r"(?is)\W*(?:(?:pass(?:ed|es)?|verdict|answer|result)[* ]*[:?][\s*]*)?+"
    r"(?:(?P<yes>yes|true|pass(?:ed)?)|no|false|fail(?:ed)?)[ *]*(?:[.,:;!\n-]|\Z)\s*(?P<rest>.*)"
)


def _the_number(reply: Any) -> Any:
    if (
        isinstance(reply, dict)
        and len(numbers := [each for each in reply.values() if type(each) in (int, float)]) == 1
    ):
        return numbers[0]
    if not isinstance(reply, str) or tries_to_call(reply, ()):
        return reply
    text = _OUT_OF_TEN.sub("", reply)
    if leading := _LEADING.match(text):
        return leading[1]
    # Later numbers are in the explanation, unless called final.
    if labelled := list(_LABELLED.finditer(text)):
        said = next((each for each in labelled if each["final"]), labelled[0])
        return reply if _OTHER_SCALE.match(text, said.end()) else said["number"]
    found = set(_NUMBER.findall(extract_answer(text)))
    return found.pop() if len(found) == 1 else reply


def _plain_request(request: str) -> WithJsonSchema:
    """Ask in plain words. Shown a JSON schema, a small model copies the schema instead of answering."""
    return WithJsonSchema({PLAIN_REQUEST: request})


Score = Annotated[
    float,
    Field(ge=0, le=10),
    BeforeValidator(_the_number),
    _plain_request('Begin with "Score: " and a number from 0 to 10.'),
]


def choice(least: int, most: int) -> Any:
    return Annotated[
        int,
        Field(ge=least, le=most),
        BeforeValidator(_the_number),
        _plain_request(f"Reply with one number from {least} to {most}."),
    ]


# A judge's pass or fail, with its reason. Neither this nor `Critique` may have a docstring: it would enter
# the schema in the request, and so could strand stored runs.
class Check(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={PLAIN_REQUEST: "Does it pass? Begin with Yes or No, then say why."}
    )

    passed: bool
    feedback: str = ""

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, reply: Any) -> Any:
        if isinstance(reply, str) and (said := _YES_OR_NO.fullmatch(reply)):
            return {"passed": bool(said["yes"]), "feedback": said["rest"]}
        return {"passed": reply} if isinstance(reply, bool) else reply


# A critic's score of a draft, with its feedback.
class Critique(BaseModel):
    model_config = ConfigDict(
        json_schema_extra={PLAIN_REQUEST: 'Begin with "Score: " and a number from 0 to 10, then say why.'}
    )

    feedback: str = ""
    score: Score

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, reply: Any) -> Any:
        return reply if isinstance(reply, dict) else {"feedback": str(reply), "score": reply}
