"""The register of what a schema cannot say: how an operator's operands and attributes must fit together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bringup.fuzzing.draws import Shape
from bringup.fuzzing.graph_builder import RandomGraphBuilder, Sketched

# By the names of inputs and attributes. None leaves one out, and an attribute that is not named is drawn.
# `operands` replaces the first inputs by their places, and `outputs` is how many outputs there are.
Arguments = dict[str, Any]
Make = Callable[[RandomGraphBuilder, str, Sketched], Arguments]


@dataclass(frozen=True)
class OperandRecipe:
    make: Make  # It gets the operator and its first operand.
    ranks: tuple[int, ...] = (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5)  # Of that, as often as each is drawn.
    fitted: Callable[[RandomGraphBuilder, Shape], Shape] = lambda _, shape: (
        shape
    )  # Makes a drawn shape suit it.


RECIPES: dict[str, OperandRecipe] = {}
ANY_AXIS = OperandRecipe.ranks[1:]
IMAGES = (3, 4, 4, 4, 5)


def recipe(ops: str, *more: Any) -> Callable[[Make], Make]:
    def register(make: Make) -> Make:
        RECIPES.update(dict.fromkeys(ops.split(), OperandRecipe(make, *more)))
        return make

    return register
