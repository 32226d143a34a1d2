"""A conversation from one run to the next.

`recording.py` writes a run's calls down on its question, the one message that even a failed turn has.
`reading.py` takes such messages back as `history`, also from JSON and in OpenAI's form. `showing.py` turns
them into what a model is sent.
"""
