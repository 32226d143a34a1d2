"""Serial ReAct with examples that were written for it: the stronger baseline on the built-in tools."""

from fanjoin.planners.react.react import ReAct
from fanjoin.planners.toolkit.prompting import Example

_EXAMPLES = (
    Example("What is the capital of Kenya?", '1. capital("Kenya")', ["Nairobi"], "Nairobi."),
    Example(
        "How many people live in Spain and Portugal together?",
        '1. population("Spain")\n2. population("Portugal")\n3. calculate("$1 + $2")',
        [46723749, 10281762, 57005511],
        "57005511 people live in Spain and Portugal together.",
    ),
    Example("What is 12 times 34?", '1. calculate("12 * 34")', [408], "408."),
    Example(
        "How many people live in the capital of Ghana?",
        '1. capital("Ghana")\n2. population($1)',
        ["Accra", 1963264],
        "1963264 people live in Accra.",
    ),
    Example(
        "What are the areas of Egypt, Cuba and Nepal?",
        '1. area("Egypt")\n2. area("Cuba")\n3. area("Nepal")',
        [1001450, 110860, 140800],
        "Egypt has 1001450 km², Cuba 110860 km² and Nepal 140800 km².",
    ),
)

planner = ReAct(protocol="text", examples=_EXAMPLES)
