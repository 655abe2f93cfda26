"""What the kinds that other engines run have in common: an architecture of their own."""

from dataclasses import replace
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from specformer_jax.drafters.base import TrainedDrafter, TrainedSettings
from specformer_jax.errors import SpecformerError
from specformer_jax.files.settings import Settings
from specformer_jax.models.config import LayerSpec
from specformer_jax.models.rope import LinearScaling, Llama3Scaling, Rope, YarnScaling


class RopeSettings(Settings):
    """Fields of a `Rope`. Were only the base class of scalings named, only it would be stored."""

    theta: PositiveFloat
    scaling: Llama3Scaling | YarnScaling | LinearScaling | None = None
    attention_factor: PositiveFloat = 1.0


class LayerSettings(Settings):
    """Fields of a `LayerSpec`. None: as the kind has it for this target."""

    mlp_width: PositiveInt | None = None
    heads: PositiveInt | None = None
    kv_heads: PositiveInt | None = None
    head_dim: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    norm_epsilon: PositiveFloat | None = None
    rope: RopeSettings | None = None
    qk_norm: bool | None = None
    qkv_bias: bool | None = None
    out_bias: bool | None = None


class PortableSettings(TrainedSettings):
    # None: the kind's own choice.
    aux_layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None
    layer: LayerSettings = Field(default_factory=LayerSettings)


class PortableDrafter(TrainedDrafter):
    settings: PortableSettings

    @property
    def default_aux_layers(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def default_spec(self) -> LayerSpec:
        """With plain RoPE, since llama.cpp drops a DFlash head's scaling."""
        return replace(self.target_spec, rope=Rope(self.target_spec.rope.theta))

    @property
    def aux_layers(self) -> tuple[int, ...]:
        return self.settings.aux_layers or self.default_aux_layers

    @property
    def spec(self) -> LayerSpec:
        given = {key: value for key, value in self.settings.layer if value is not None}
        if "rope" in given:
            given["rope"] = Rope(**dict(given["rope"]))
        return replace(self.default_spec, **given)

    def check_settings(self) -> None:
        spec, layers = self.spec, len(self.target.layers)
        if max(self.aux_layers) > layers:
            raise SpecformerError(
                f"The head reads hidden state {max(self.aux_layers)}, and the model has {layers} "
                "layers. Use the head's own model, or lower head.aux_layers."
            )
        if spec.heads % spec.kv_heads:
            raise SpecformerError(
                f"The head's {spec.heads} attention heads cannot share {spec.kv_heads} key-value "
                "heads. Make head.layer.heads a multiple of head.layer.kv_heads."
            )
