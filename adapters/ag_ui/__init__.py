"""Serving a chat front end by the AG-UI protocol.

`events.py` is the entry, and loads the protocol's package only when it is used. `conversation.py` reads a
client's messages, `interrupts.py` handles its decisions, and `transcript.py` shows it the run.
"""
