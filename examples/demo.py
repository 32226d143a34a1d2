"""One question through the compiler and through serial ReAct, on a model that runs on this machine."""

import subprocess
import sys

QUESTION = sys.argv[1] if sys.argv[1:] else "What is the most populous neighbour of Peru?"

print(f"Question: {QUESTION}")
exit_codes = []
for title, planner in (("Compiler", "compiler"), ("Serial ReAct, text protocol", "react")):
    print(f"\n== {title} ==", flush=True)
    command = [sys.executable, "-m", "fanjoin.cli", "run", "--planner", planner, "--", QUESTION]
    exit_codes.append(subprocess.run(command).returncode)
    if exit_codes[-1] > 1:  # the model could not be had, or Ctrl-C
        sys.exit(exit_codes[-1])

print("\nBoth runs are shown as they came out. Their times say nothing about speed-up: the model is")
print("tiny, the tools are instant, and most of each time is the CPU reading the prompt.")
sys.exit(exit_codes[0])
