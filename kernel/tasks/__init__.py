"""How a tool is called. In the order in which a call passes through them:

plan.py        `plan.add` finds the tool, and the tasks that the arguments refer to
round.py       wires the task into its plan's graph, which starts it once its inputs exist
               (expressions.py does so for calls that are known only once other tasks have ended)
lifecycle.py   final arguments, guard, approval, and the order of writes
call.py        the budget, and the loop of retries and hedges
attempt.py     the quota and the timeout, and then the tool's own code
"""
