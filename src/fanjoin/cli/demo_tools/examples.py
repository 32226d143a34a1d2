"""Worked questions for the built-in tools. Every planner is shown the same ones, each in its own form."""

from fanjoin import Example

PLACE_EXAMPLES = (
    Example("What is the capital of Kenya?", """1. finish(f"It is {capital('Kenya')}.")""", ["Nairobi"]),
    Example(
        "How many people live in Spain and Portugal together?",
        """1. finish(f"{population('Spain') + population('Portugal')} people.")""",
        [46723749, 10281762],
    ),
    Example(
        "Does Nepal border India?",
        '1. finish("Yes." if "India" in neighbours("Nepal") else "No.")',
        [["China", "India"]],
    ),
    Example(
        "How many neighbours has Sweden?",
        """1. finish(f"It has {len(neighbours('Sweden'))}.")""",
        [["Norway", "Finland"]],
    ),
    Example("What is the square root of 1764?", """1. finish(f"It is {calculate('sqrt(1764)')}.")""", [42]),
    Example(
        "Does Laos have more people than Chile?",
        '1. finish("Yes." if population("Laos") > population("Chile") else "No.")',
        [7061507, 18729160],
    ),
    Example(
        "How many people live in the capital of Ghana?",
        """1. finish(f"{population(capital('Ghana'))} people.")""",
        ["Accra", 1963264],
    ),
    Example(
        "Is Egypt, Cuba or Nepal the smallest country?",
        """1. finish(f"It is {min(['Egypt', 'Cuba', 'Nepal'], key=area)}.")""",
        [1001450, 110860, 140800],
    ),
    Example(
        "Which city is the capital of the largest neighbour of Tunisia?",
        """1. finish(f"It is {capital(max(neighbours('Tunisia'), key=area))}.")""",
        [["Algeria", "Libya"], 2381740, 1759540, "Algiers"],
    ),
    Example(
        "Who has more people, Belgium or Chile?",
        """1. finish(f"It is {max(['Belgium', 'Chile'], key=population)}.")""",
        [11422068, 18729160],
    ),
    Example(
        "What are the capitals of Egypt, Cuba and Nepal?",
        '1. capital("Egypt")\n2. capital("Cuba")\n3. capital("Nepal")',
        ["Cairo", "Havana", "Kathmandu"],
        "They are Cairo, Havana and Kathmandu.",
    ),
    Example(
        "What is the least populous neighbour of Uruguay?",
        """1. finish(f"It is {min(neighbours('Uruguay'), key=population)}.")""",
        [["Brazil", "Argentina"], 209469333, 44494502],
    ),
)
