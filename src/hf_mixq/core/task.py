"""What a model gives, which decides how its errors are weighed and reported."""

from enum import StrEnum


class Task(StrEnum):
    TEXT = "text"  # the next token's logits
    EMBEDDING = "embedding"  # a vector for a whole text
    SCORE = "score"  # one or a few numbers for a text or a pair: rerankers, reward models, classifiers
