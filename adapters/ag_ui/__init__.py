"""Serving a chat front end by the AG-UI protocol.

`events.py` is the entry, and loads the protocol's package only when it is used. `client.py` knows what a
client may see and resume, `conversation.py` reads its messages, `interrupts.py` handles its decisions, and
`transcript.py` shows it the run.
"""
