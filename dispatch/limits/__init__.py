"""Quotas, and the order in which they serve the calls that wait.

A `Permit` is one request's handle on a `Quota`, which enforces a `Limits` with a cap on concurrency, a
`Meter` for each rate, and a `Pause`. Calls that cannot start wait in its `FairQueue`, in this order:

    priority    a higher one always goes first                            fair_queue.py
    tenant      the one that has used least of the quota                  fair_queue.py
    run         those that have begun, then those that can still finish   run_order.py, durations.py
    call        the one that most tasks wait for                          run_order.py

`Admission` and `Backpressure` hold back whole runs. Each does so with a quota of its own, in the same order.
"""
