"""What the three clients ask of the models in `clients.rs`, and what they must hear."""

import contextlib
import sys
from typing import Literal

import pydantic

URL = f"http://{sys.argv[1]}"
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
# How "smol" goes on: by a token from "France is", and from "1, 2, 3, 4," by two tokens and up to the 7.
CITY_TOKEN, TWO_TOKENS, UP_TO_SEVEN = {
    "trained": (" Paris", " 5", " 5, 6, "),
    "puppet": ("Paris", "Paris 5, 6", "Paris 5, 6, "),
}[sys.argv[2]]
TOO_LONG = [{"role": "user", "content": "word " * 1200}]

WEATHER = [{"role": "user", "content": "How is the weather?"}]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "Of a city", "parameters": CITY}
THOUGHT, REMARK, CALLS = "I must look.", "One moment.", [{"city": "Zürich"}, {"city": "北京"}]
# The model gives this answer only to a prompt that ends in this result.
RESULT, ANSWER = "21 degrees", "It is mild in both. Enjoy the day!"


class Capital(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_large: bool


@contextlib.contextmanager
def refused(kind, *words):
    try:
        yield
    except kind as error:
        assert all(word in f"{error} {getattr(error, 'body', '')}" for word in words), error
    else:
        sys.exit(f"{kind} was not raised")
