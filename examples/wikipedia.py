"""Tools for the LLMCompiler paper's question sets, whose authors allow 10% on numbers:

    fanjoin compare --model openai:gpt-6-luna --tools examples/wikipedia.py \\
        --questions parallelqa_dataset.json --limit 20 --tolerance 0.1 \\
        --instructions "Answer with a name, a number, yes or no, and nothing more."

WIKIPEDIA_API names another MediaWiki site. Wikipedia asks its clients to say who runs them, so
put your address in WIKIPEDIA_CONTACT.
"""

import math
import os
import statistics
from typing import Literal

import httpx

from fanjoin import Limits, ToolContext, ToolError, tool

API = os.environ.get("WIKIPEDIA_API", "https://en.wikipedia.org/w/api.php")
AGENT = f"fanjoin-example/1.0 ({os.environ.get('WIKIPEDIA_CONTACT', 'no contact given')})"

client = httpx.AsyncClient(headers={"user-agent": AGENT}, timeout=15, follow_redirects=True)


@tool(effect="read", retries=2, limits=Limits(concurrency=8))
async def search(title: str) -> str:
    """Give the opening of the Wikipedia article that best fits a title."""
    best_match = {"generator": "search", "gsrsearch": title, "gsrlimit": 1}
    opening = {"prop": "extracts", "exintro": 1, "explaintext": 1, "exchars": 1200}
    response = await client.get(
        API, params={"action": "query", "format": "json", "formatversion": 2, **best_match, **opening}
    )
    reply = response.raise_for_status().json()
    if "error" in reply:  # the API's own errors come with status 200
        raise ToolError(f"Wikipedia said: {reply['error']['info']}")
    for page in reply.get("query", {}).get("pages", ()):
        return f"{page['title']}: {page.get('extract', '')}"
    raise ToolError(f"Wikipedia has nothing on {title!r}")


@tool(effect="read")
async def figure(title: str, quantity: str, ctx: ToolContext) -> float:
    """Read one number from a Wikipedia article, for use in arithmetic.

    Args:
        quantity: With its unit, such as "depth in metres".
    """
    article = await ctx.run.call(search, {"title": title})
    number = await ctx.run.ask(
        f"{article}\n\nGoing by this text, what is the {quantity}? Give null if it does not say.",
        output=float | None,
    )
    if number is None:
        raise ToolError(f"the article on {title!r} does not give the {quantity}")
    return number


@tool(effect="read")
async def arithmetic(
    operation: Literal["sum", "difference", "product", "quotient", "mean", "min", "max"], numbers: list[float]
) -> float:
    """Combine numbers. A difference or a quotient is of the first and the rest."""
    if not numbers or (operation == "quotient" and 0 in numbers[1:]):
        raise ToolError(f"there is no {operation} of {numbers}")
    if operation == "difference":
        return numbers[0] - sum(numbers[1:])
    if operation == "quotient":
        return numbers[0] / math.prod(numbers[1:])
    return {"sum": sum, "product": math.prod, "mean": statistics.fmean, "min": min, "max": max}[operation](
        numbers
    )
