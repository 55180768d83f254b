"""What the tests with generated input share. They are seeded, and AIODAG_TEST_SEEDS runs more examples."""

import os

import hypothesis
from hypothesis import strategies as st

SEEDS = int(os.environ.get("AIODAG_TEST_SEEDS", 60))
seeded = hypothesis.settings(
    max_examples=4 * SEEDS,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)


@st.composite
def damaged(draw, bodies):
    body = draw(bodies)
    if draw(st.integers(0, 3)) < 3:
        return body
    at = draw(st.integers(0, len(body)))
    return body[:at] + draw(st.binary(max_size=5)) + body[at + draw(st.integers(0, 5)) :]
