"""What to train, on which cells, and for how long."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from functools import cached_property

from bloodfilm.evaluation.labels import reader
from bloodfilm.evaluation.labels.examples import Example
from bloodfilm.io.images.sources import compute_file_digest
from bloodfilm.training import methods
from bloodfilm.training.recipe import Recipe


@dataclass(frozen=True)
class TrainingJob:
    method: str
    recipe: Recipe
    examples: list[Example]  # without the test split
    first_examples: list[Example] | None = None  # for the method's first stage
    max_steps: int | None = None
    seconds: float | None = None  # of processor time; if given, it sets the number of steps
    white: tuple[str, ...] = ()  # the custom classes that are white cells; it does not affect the weights

    @cached_property
    def identity(self) -> str:
        """Changes with any setting, image or label, and with a file that a setting names."""
        inputs: list = [self.method, asdict(self.recipe), self.max_steps, self.seconds]
        for examples in (self.examples, self.first_examples or []):
            inputs += reader.compute_content_keys(examples)
            inputs += [(example.labels, example.split, example.group) for example in examples]
            inputs += [compute_file_digest(str(example.mask)) for example in examples if example.mask]
        inputs += [compute_file_digest(str(path)) for path in self.recipe.files]
        return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()[:16]


def build_recipe(method: str, preset: str, settings: dict[str, str], has_first_stage: bool = False) -> Recipe:
    """A preset with a user's settings."""
    recipe = methods.get_method_class(method).PRESETS[preset]
    if has_first_stage:  # then the main images are the poor ones already
        recipe = replace(recipe, degraded=False)
    return recipe.with_settings(settings)
