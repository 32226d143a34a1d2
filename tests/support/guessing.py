"""Replays recorded and invented conversations to a predictor, and counts how its guesses fare."""

import gzip
import json
from collections import Counter

from fanjoin.kernel.prediction.steps import Called, Said

SNIPS_READS = {name: {} for name in ("GetWeather", "SearchCreativeWork", "SearchScreeningEvent")}


def key(tool, args):
    return tool, json.dumps(args, sort_keys=True)


def followed(forecast, guesses, look_up):
    """The guesses, and all that build on their results."""
    guesses = list(guesses)
    for guess in guesses:
        if (result := look_up(guess.tool, guess.args)) is not None:
            guesses += forecast.after_guess(guess, result)
    return guesses


def score(predictor, earlier, turn, schemas, look_up=lambda tool, args: None):
    """Counts the turn's reads, the guesses, and those that were used."""
    counts, waiting = Counter(), {}
    forecast = predictor.begin(earlier, schemas)
    for step in turn:
        if isinstance(step, Called) and not step.is_read:
            waiting.clear()
        elif isinstance(step, Called) and step.tool in schemas:
            counts["reads"] += 1
            if guess := waiting.pop(key(step.tool, step.args), None):
                counts.update(["used", ("used", int(guess.chance * 10))])
        for guess in followed(forecast, forecast.after(step), look_up):
            waiting[key(guess.tool, guess.args)] = guess
            counts.update(["guesses", ("guesses", int(guess.chance * 10))])
    return counts


def records(path):
    with gzip.open(path, "rt") as lines:
        return [json.loads(line) for line in lines]


def snips_turn(record):
    (call,) = record["calls"]
    return [
        Said(record["question"]),
        Called(call["name"], call["arguments"], "", call["name"] in SNIPS_READS),
    ]


def tau_calls(conversation):
    return [call for step in conversation["steps"] for call in step.get("calls", ())]


def tau_schemas(conversations):
    return {
        call["name"]: {} for each in conversations for call in tau_calls(each) if call["effect"] == "read"
    }


def tau_turns(conversation):
    """Each turn, with the steps before it."""
    turns = []
    for step in conversation["steps"]:
        if step["role"] == "user":
            turns.append([Said(step["text"])])
        for call in step.get("calls", ()):
            result = None if call["error"] else call["result"]
            turns[-1].append(Called(call["name"], call["arguments"], result, call["effect"] != "write"))
    return [([step for turn in turns[:at] for step in turn], turns[at]) for at in range(len(turns))]


def tau_score(predictor, conversations, lookups, schemas):
    counts = Counter()
    stored = {key(each["name"], each["arguments"]): each["result"] for each in lookups}
    for conversation in conversations:
        calls = [call for call in reversed(tau_calls(conversation)) if not call["error"]]
        results = stored | {key(call["name"], call["arguments"]): call["result"] for call in calls}
        for earlier, turn in tau_turns(conversation):
            counts += score(predictor, earlier, turn, schemas, lambda *call, of=results: of.get(key(*call)))
    return counts
