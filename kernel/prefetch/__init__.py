"""Starting reads before a model asks for them.

A `Prefetcher` holds what has been learnt (`prediction/`). Each run that has one gets its own `Guesses`, which
listens to the run's events: the question and each result suggest reads, and any other call drops them all.

A guess takes the way of every task, with its guard, hooks and timeout, but beside the run (`reading.py`). No
budget, journal or reader of events knows of it. When the run makes the same call, that task takes the guess's
value, and is charged and recorded as if it had called the tool itself. So a replay needs no guesses.

With `show=True`, likely guesses become tasks unasked, and are put into the model's requests (`showing.py`).
"""
