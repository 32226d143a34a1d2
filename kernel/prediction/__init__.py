"""Learns which reads follow which words and results, and guesses them. There is no I/O here.

What is learnt is a set of rules (`rules.py`). A rule names a tool and where each argument is found: in a
field of an earlier step or in the schema (`fields.py`), or in the user's words, where a perceptron tags it
(`tagger.py`). It holds no values, so it can only be filled in from the conversation at hand.

A `Forecast` (`forecast.py`) follows one run. At each step it fills in the rules that draw on that step, and
asks each rule how likely its call is. The rule answers by a regression on the circumstances: how well the
question's words fit it, how sure the tagger was, whether the model has begun on the same list, and so on.

A `Predictor` (`predictor.py`) learns from a finished turn in three stages. It adds the rules that explain the
turn's calls. It replays the turn through a `Forecast`, and tells each rule which of its calls were asked for.
Only then do the perceptrons see the turn, so that chances are measured on words that were new to them.

Every table has a cap and forgets what was used longest ago. Words, paths and constants are kept as hashes.
"""
