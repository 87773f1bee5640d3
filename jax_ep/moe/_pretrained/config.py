"""What a checkpoint's config.json says."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_ep._core.checks import positive_int

_REQUIRED = object()


class Config:
    """An object of the file. It notes which keys were asked for. A null counts as no key."""

    def __init__(self, values: Any, where: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{where} is {values!r}, but must be a JSON object.")
        self.values = {key: value for key, value in values.items() if value is not None}
        self.where, self.asked = where, set[str]()

    def get(self, key: str, default: Any = _REQUIRED) -> Any:
        self.asked.add(key)
        if key not in self.values and default is _REQUIRED:
            raise ValueError(f"{self.where} lacks `{key}`. Use the file that the model came with.")
        return self.values.get(key, default)

    def size(self, *keys: str) -> int:
        """Under the first of these names that is there."""
        key = next((key for key in keys if key in self.values), keys[0])
        return positive_int(key, self.get(key))

    def section(self, key: str) -> "Config":
        return Config(self.get(key), f"`{key}` of {self.where}")

    def one_of(self, key: str, *known: Any, default: Any = _REQUIRED) -> Any:
        if (value := self.get(key, default)) not in known:
            raise ValueError(
                f"`{key}` is {value!r} in {self.where}, but jax_ep implements only "
                f"{', '.join(map(repr, known))}. For anything else, make a `moe.Layer` yourself "
                "and give its `load` the weights."
            )
        return value

    def assume(self, **values: Any) -> None:
        """Each key must have its value, or be absent."""
        for key, value in values.items():
            self.one_of(key, value, default=value)


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    latent: int  # Of the rows that the routed experts take.
    width: int

    @classmethod
    def of(cls, config: Config) -> "Sizes":
        return cls(
            config.size("num_experts", "num_local_experts", "n_routed_experts"),
            config.size("num_experts_per_tok", "top_k_experts"),
            config.size("hidden_size"),
            config.size("moe_latent_size", "hidden_size"),
            config.size("moe_intermediate_size", "intermediate_size"),
        )


def language_model(values: Any, where: str) -> Config:
    """A model that also sees or hears has its language model's keys in a section."""
    if "text_config" not in (whole := Config(values, where)).values:
        return whole
    inherited = {key: whole.get(key, None) for key in ("model_type", "quantization_config")}
    return Config(inherited | whole.section("text_config").values, where)
