"""The tensors of a dense decoder, as a tensor-parallel engine lays them out."""

from dataclasses import dataclass

from profiler.architecture.config import Config
from profiler.core.errors import InputError

_VOCABULARY_PADDING = 64
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "granite", "phi3")


@dataclass(frozen=True)
class DenseModel:
    model_type: str
    dtype: str
    layers: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_size: int
    max_positions: int
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool

    def local_kv_heads(self, tp: int) -> int:
        return max(1, self.kv_heads // tp)

    def layer_parameters(self, tp: int) -> int:
        hidden, width = self.hidden_size, self.intermediate_size // tp
        query = self.heads // tp * self.head_size
        qkv = query + 2 * self.local_kv_heads(tp) * self.head_size
        biases = self.qkv_bias * qkv + self.output_bias * hidden
        biases += self.mlp_bias * (2 * width + hidden)
        norms = 2 * hidden + (2 * self.head_size if self.model_type == "qwen3" else 0)
        return hidden * (qkv + query + 3 * width) + biases + norms

    def embedding_parameters(self, tp: int) -> int:
        padded = -(-self.vocab_size // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
        return padded // tp * self.hidden_size


def read_dense_model(config: Config) -> DenseModel:
    model_type = config.get("model_type")
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if model_type not in _MODEL_TYPES or window or "quantization_config" in config:
        raise InputError(f"Only unquantized {', '.join(_MODEL_TYPES)} models are modelled.")
    try:
        heads = config["num_attention_heads"]
        return DenseModel(
            model_type=model_type,
            dtype=config.get("dtype") or config.get("torch_dtype") or "float32",
            layers=config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            intermediate_size=config["intermediate_size"],
            vocab_size=config["vocab_size"],
            heads=heads,
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=config.get("head_dim") or config["hidden_size"] // heads,
            max_positions=config["max_position_embeddings"],
            qkv_bias=model_type == "qwen2" or bool(config.get("attention_bias")),
            output_bias=bool(config.get("attention_bias")),
            mlp_bias=bool(config.get("mlp_bias")),
            tied_embeddings=bool(config.get("tie_word_embeddings")),
        )
    except KeyError as error:
        raise InputError(f"The model's config has no {error}.") from error
