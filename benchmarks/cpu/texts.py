"""Requests in plain language, because what speculation gains depends on what the model writes."""

_LETTER = """Dear Ms Okafor,

Thank you for your order of twelve oak chairs, which we recieved on Monday. The timber has now \
arrived at our workshop, and we expect to finish the frames by the end of the month. The seats \
will take another two weeks, because the cloth that you chose is woven to order. We will deliver \
the chairs on a Friday, and our driver will call you an hour before he arrives. If that day does \
not suit you, please tell us by return of post.

Yours sincerely,
The workshop"""
_NOTICE = """The library will be closed from 3 March to 17 March while the roof is repaired. \
Books that fall due in that time may be kept until the end of March, and no fines will be \
charged. The reading group will meet in the school hall instead, on Tuesdays at seven. Readers \
who have reserved a book can collect it from the town hall, where a member of staff will be on \
duty every morning. We are sorry for the trouble, and we look forward to seeing you again."""
_CODE = '''def summarise(orders):
    """Return the total price and the number of items for each customer."""
    totals = {}
    for order in orders:
        name = order["customer"]
        if name not in totals:
            totals[name] = {"price": 0.0, "items": 0}
        for line in order["lines"]:
            totals[name]["price"] += line["price"] * line["quantity"]
            totals[name]["items"] += line["quantity"]
    return totals'''
_RECIPE = """Warm the milk in a small pan and stir in the yeast. Put the flour and the salt in a \
large bowl, pour in the milk, and knead the dough for ten minutes. Leave it under a cloth until \
it has doubled in size. Cut it into eight pieces, roll each piece into a ball, and set the balls \
on a tray. Brush them with egg and bake them for twenty minutes, until they are brown on top and \
sound hollow when you tap them."""

EDITS = [
    f"{_LETTER}\n\nCorrect the spelling in this letter, and write the whole letter again.",
    f"{_NOTICE}\n\nRewrite this notice with April in place of March. Change nothing else.",
    f"```python\n{_CODE}\n```\n\nRename totals to result in this function.",
    f"{_RECIPE}\n\nRewrite this recipe with water in place of milk. Change nothing else.",
]
STORIES = [
    f"Write a story about {subject}."
    for subject in ("a lighthouse keeper", "a lost key", "the first snow", "two rival bakers")
]
QUESTIONS = (
    "Why is the sky blue in the day and red at sunset?",
    "Give me a packing list for three days of walking in the hills.",
    "A train covers 180 km in two and a half hours. What is its average speed? Show your steps.",
    "Write a polite email that asks my landlord to repair the heating.",
    "Explain the difference between a process and a thread.",
    "Translate into French: The museum opens at nine and closes at five.",
    "Write a Python function that tells whether a string is a palindrome.",
    "Write an SQL query that lists the ten customers who spent the most last year.",
)
