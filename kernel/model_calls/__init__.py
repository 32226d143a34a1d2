"""How a model is called. In the order in which a call passes through them:

ask.py       `run.ask` and `run.stream` make a request, and name it by its path
reply.py     what the planner reads
call.py      the budget of calls, and the loop of retries, hedges and fallbacks
attempt.py   the budget of tokens and the quota, and then the model's own `stream`
"""
