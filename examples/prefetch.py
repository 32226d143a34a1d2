"""A prefetcher learns a workload's reads, and then saves the turn that would have asked for them.

The model and the tools are simulated, in virtual time.
"""

from statistics import median

from fanjoin import Compiler, Kernel, Prefetcher
from fanjoin.bench import Workload, in_virtual_time


async def main():
    work, prefetcher = Workload("fan-out", size=20), Prefetcher(show=True)
    for each in (None, prefetcher):
        kernel = Kernel(Compiler(), model=work.provider.model(), tools=work.tools, prefetcher=each)
        results = [await kernel.run(question.text) for question in work.questions]
        print("with   " if each else "without", end=" ")
        print("model calls:", *(result.usage.model_calls for result in results), end="; ")
        print(f"median {median(result.seconds for result in results):.1f} s")
    print(prefetcher.stats())


in_virtual_time(main())
