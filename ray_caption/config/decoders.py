"""Each decoder's settings, and all else that the driver knows of it without loading torch.

To add a decoder, write its settings here and list them in DECODER_SETTINGS. Then write its network in
models/decoders/, and list that in `captioning_model.DECODERS`.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, create_model

from ray_caption.config.section import Section, Share, Width


class DecoderSettings(Section):
    """What every decoder has. A subclass adds its own settings, and may change a default."""

    title: ClassVar[str]
    """The decoder's name in a sentence."""
    warm_up_settings: ClassVar[tuple[str, ...]] = ()
    """The `train` settings that its network's `warm_up` reads."""

    decoder: str
    grid_size: Width = 512
    """The width that the backbone's features are projected to."""
    embedding_size: Width = 256
    """The width of word and topic embeddings."""
    hidden_size: Width = 512
    """The width of the decoder's state."""
    topics: Width = 4
    """The topics, or attributes, that the decoder sees."""
    dropout: Share = 0.43
    """On the LSTM's inputs and its state; half as much before the output layer."""

    @property
    def sees_topics(self) -> bool:
        return True

    def free_of_weights(self) -> set[str]:
        """The settings that a trained model can be given other values of, as they shape no weight."""
        return {"topics", "dropout"}

    def free_within_a_run(self) -> set[str]:
        """The settings that may change when a run resumes."""
        return set()

    def without_visual_attention(self) -> Self:
        """What the first of two phases trains, when `train.visual_attention_first` is false."""
        return self


class SimNetSettings(DecoderSettings):
    """The defaults of the gate, the attentions, the topics and dropout won the search in docs/results.md."""

    title = "simNet"
    warm_up_settings = ("gate_warm_up",)

    decoder: Literal["simnet"] = "simnet"
    input_attention: bool = False
    """Attend over the grid for the LSTM's input. Without it, the LSTM gets the grid's mean."""
    output_attention: bool = True
    """Attend over the grid for the output."""
    topic_attention: bool = True
    """Attend over the topics."""
    gate: Literal["learned"] | Annotated[float, Field(ge=0, le=1)] = "learned"
    """`learned`, or a fixed weight for the topics' side; 0.5 is the paper's "no gate"."""
    shared_scorer: bool = False
    """The gate scores with topic attention's weights, as in the paper."""
    gate_size: Width = 64
    """The width of a scorer that is not shared."""
    gate_temperature: PositiveFloat = 0.59
    """Divides the gate's score. Above 1 the gate stays nearer to 0.5."""
    gate_penalty: Annotated[float, Field(ge=0)] = 0.01
    """The loss's weight on the gate's squared log-odds. At 0, as in the paper, the gate can stick at 1."""
    visual_attention_size: Width = 32
    """The width of input and of output attention."""
    topic_attention_size: Width = 64
    """The width of topic attention (5 in the paper)."""
    layer_norm: bool = True
    """Normalise the projected grid (the paper does not)."""

    @property
    def sees_topics(self) -> bool:
        return self.topic_attention

    def free_of_weights(self) -> set[str]:
        return super().free_of_weights() | {"gate_temperature", "gate_penalty"}

    def free_within_a_run(self) -> set[str]:
        return {"gate_penalty"}  # It frees a gate that has stuck.

    def without_visual_attention(self) -> Self:
        return self.model_copy(update={"input_attention": False, "output_attention": False, "gate": 1.0})


class SemanticAttentionSettings(DecoderSettings):
    """The paper's ATT-FCN, and with other topic sources or another `fusion`, its variants."""

    title = "Semantic attention"

    decoder: Literal["attfcn"] = "attfcn"
    dropout: Share = 0.3
    """On the LSTM's inputs and its state; half as much before the output layer."""
    input_attention: bool = True
    """Attributes enter the LSTM's input."""
    output_attention: bool = True
    """Attributes enter the output."""
    fusion: Literal["attention", "max", "concatenate"] = "attention"
    """How attributes are combined: `attention`, `max` or `concatenate` (ATT, MAX and CON)."""
    attention_penalty: Annotated[float, Field(ge=0)] = 0.001
    """The weight of the attention regulariser."""
    penalty_p: Annotated[float, Field(ge=1)] = 2
    """The regulariser's p, against attention that stays on one attribute."""
    penalty_q: Annotated[float, Field(gt=0, le=1)] = 0.5
    """Its q, against attention that is spread at one step."""

    @property
    def sees_topics(self) -> bool:
        return self.input_attention or self.output_attention

    def free_of_weights(self) -> set[str]:
        free = super().free_of_weights() | {"attention_penalty", "penalty_p", "penalty_q"}
        return free - {"topics"} if self.fusion == "concatenate" else free


DECODER_SETTINGS: dict[str, type[DecoderSettings]] = {"simnet": SimNetSettings, "attfcn": SemanticAttentionSettings}
"""By the value of `model.decoder`. The first is the default."""
WARM_UP_SETTINGS = {name for kind in DECODER_SETTINGS.values() for name in kind.warm_up_settings}


def _keys_of_all_decoders() -> Any:
    names = tuple(DECODER_SETTINGS)
    keys: dict[str, Any] = {
        "decoder": (Literal[names], Field(names[0], description=" or ".join(f"`{name}`" for name in names) + "."))
    }
    for kind in DECODER_SETTINGS.values():
        for name, field in kind.model_fields.items():
            keys.setdefault(name, (field.annotation, field))
    return create_model("DecoderKeys", __base__=Section, **keys)


class ModelSettings(_keys_of_all_decoders()):  # type: ignore[misc]
    """A job's `model` section. It takes the keys of every decoder, so that one file or search can try several."""

    def architecture(self) -> DecoderSettings:
        """The chosen decoder's own settings, over its own defaults."""
        kind = DECODER_SETTINGS[self.decoder]
        return kind.model_validate(kind.known(self.given()))
